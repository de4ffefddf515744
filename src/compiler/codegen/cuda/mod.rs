//! The entry points of one kernel, in CUDA. Each thread of a pair entry point owns a few rows, and its block shares tiles of
//! columns. `cuda::launch` supplies the arguments, and the tables that they point to.

mod nest;
mod tile;

use std::collections::BTreeSet;

use nest::ThreadNest;
use tile::Buffering;
pub use tile::Tile;

use super::statements::{self, Text, panel_name};
use crate::base::Precision;
use crate::compiler::ir::{Instr, IrFunction, Space, TensorProduct, TensorSum, Ty};
use crate::compiler::lower::{EntryPoint, KernelIr};
use crate::compiler::schedule::{Products, WideSums};

/// Lanes in a group of a panel: one warp.
pub const LANES: usize = 32;
pub const POINT_THREADS: usize = 128;
/// The words that `write_words` takes.
pub const WRITTEN_WORDS: usize = 496;
/// A launch's argument has room for tables of this many batch axes, and for this many words of the host's values.
const INLINE_RANK: usize = 3;
const INLINE_VALUES: usize = 32;
/// Three tables must fit in the 4096 bytes that every driver takes.
const MOST_INLINE_WORDS: usize = 152;
/// Threads that pack points compute parameters themselves, if that takes at most this many instructions.
const SHORT_ONCE: usize = 96;
/// With fewer threads on a row, the thresholds that they could share are no better than their own.
const FEWEST_SHARING: usize = 8;
/// The source of the kernels that no formula changes.
pub const UTILITIES: &str = concat!(include_str!("sort.h"), include_str!("utilities.h"));
/// A warp offers its flagged columns once one row has this many. More would keep more threads busy, and leave the worst
/// of each top-k further out of date. It is a power of two, so that one comparison serves all of a thread's rows.
const FLAGGED_COLUMNS: usize = 8;

/// The pair entry points. Which one runs depends on the sizes, so all of a kernel's are compiled together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// Several rows for each thread, for large jobs.
    Tall,
    /// As few as can be, for small jobs and for pruning.
    Short,
}

impl Variant {
    /// Those that a kernel has, tallest first. A kernel whose threads hold no more rows in a tall row tile has only short ones.
    pub(crate) fn all(kernel: &KernelIr) -> impl Iterator<Item = Self> {
        let tall = (Self::Tall.rows(kernel) > Self::Short.rows(kernel)).then_some(Self::Tall);
        tall.into_iter().chain([Self::Short]).filter(|_| kernel.columns.is_some())
    }

    /// The entry point's name, as a profiler shows it.
    pub fn name(self) -> &'static str {
        if self == Self::Tall { "pairs_tall" } else { "pairs_short" }
    }

    pub(crate) fn threads(self) -> usize {
        if self == Self::Tall { 128 } else { 64 }
    }

    fn rows(self, kernel: &KernelIr) -> usize {
        if self == Self::Tall { kernel.schedule.rows } else { kernel.schedule.spread().min(2) }
    }

    pub(crate) fn row_tile(self, kernel: &KernelIr) -> usize {
        self.lanes(kernel) / kernel.schedule.spread()
    }

    /// The rows of all a block's threads. Threads that share a row count it once each.
    pub(crate) fn lanes(self, kernel: &KernelIr) -> usize {
        self.threads() * self.rows(kernel)
    }
}

/// The entry points that run for each point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PointEntry {
    Once,
    PackRows,
    PackColumns,
    Finish,
}

impl PointEntry {
    pub const ALL: [Self; 4] = [Self::Once, Self::PackRows, Self::PackColumns, Self::Finish];
    /// These share the launches of `pack`, each with blocks of its own.
    pub const PACKING: [Self; 3] = [Self::Once, Self::PackRows, Self::PackColumns];

    fn name(self) -> &'static str {
        ["once", "pack_rows", "pack_columns", "finish_rows"][self as usize]
    }

    pub fn entry_point(self, kernel: &KernelIr) -> &EntryPoint {
        [&kernel.once, &kernel.pack_rows, &kernel.pack_columns, &kernel.finish][self as usize]
    }

    /// Whether several threads can share the work of a point.
    pub fn takes_a_subwarp(self, kernel: &KernelIr) -> bool {
        let of_state = match self {
            Self::PackRows => Some(&kernel.start),
            Self::Finish => Some(&kernel.merge),
            _ => None,
        };
        of_state.into_iter().chain([&self.entry_point(kernel).function]).any(statements::suits_a_subwarp)
    }

    pub fn exists(self, kernel: &KernelIr) -> bool {
        !self.entry_point(kernel).function.is_empty() || self == Self::PackRows && !kernel.start.is_empty()
    }
}

/// Whether the parameters can be packed in the same launch as the points, whose threads then compute their own.
pub fn has_short_once(kernel: &KernelIr) -> bool {
    let once = &kernel.once.function;
    once.scratch == 0 && once.instrs.len() <= SHORT_ONCE && !once.instrs.contains(&Instr::End)
}

/// The words of a table of ports, as `gpu.h` describes it.
pub fn table_words(entry_point: &EntryPoint, rank: usize) -> usize {
    1 + rank + (entry_point.sources.len() + entry_point.sinks.len()) * (5 + rank)
}

/// The words that come with a launch.
pub fn inline_words(entry_point: &EntryPoint) -> usize {
    let values = if entry_point.sources.is_empty() { 0 } else { INLINE_VALUES };
    (table_words(entry_point, INLINE_RANK) + values).next_multiple_of(2).min(MOST_INLINE_WORDS)
}

pub fn entry_points(kernel: &KernelIr) -> [&EntryPoint; 5] {
    [&kernel.pairs, &kernel.once, &kernel.pack_rows, &kernel.pack_columns, &kernel.finish]
}

/// `-lineinfo` lets profilers and compute-sanitizer name source lines; it does not change the code. The engines write
/// each fused multiply-add themselves, so the compiler must add none.
pub fn flags(architecture: &str) -> Vec<String> {
    [&format!("-arch={architecture}"), "--fmad=false", "-lineinfo", "-w"].map(String::from).into()
}

fn products(kernel: &KernelIr) -> BTreeSet<TensorProduct> {
    let product = |instr: &Instr| if let &Instr::Multiply(product) = instr { Some(product) } else { None };
    kernel.pairs.function.instrs.iter().filter_map(product).collect()
}

fn tensor_sums(kernel: &KernelIr) -> BTreeSet<TensorSum> {
    let sum = |instr: &Instr| if let &Instr::Accumulate(sum, _) = instr { Some(sum) } else { None };
    kernel.pairs.function.instrs.iter().filter_map(sum).collect()
}

fn has_thresholds(kernel: &KernelIr) -> bool {
    kernel.pairs.function.instrs.iter().any(|instr| matches!(instr, Instr::Offer { thresholds: Some(_), .. }))
}

fn has_flags(kernel: &KernelIr) -> bool {
    kernel.pairs.function.instrs.iter().any(|instr| matches!(instr, Instr::Flag(..)))
}

/// The slots of a pair entry point's lane: the function's own, and then its list of flagged columns.
pub fn pair_scratch(kernel: &KernelIr) -> usize {
    kernel.pairs.function.scratch
        + if has_flags(kernel) { FLAGGED_COLUMNS + kernel.schedule.columns } else { 0 }
}

/// A row's place in the panel of rows, for each of a thread's rows.
fn row_starts(rows: usize, offset: usize) -> String {
    let starts: Vec<String> = (0..rows).map(|row| format!("rows_{row} + {offset}LL*LANES")).collect();
    format!("{{{}}}", starts.join(", "))
}

/// Every entry point of the kernel.
pub fn source(kernel: &KernelIr) -> String {
    let mut text = prelude(kernel);
    point_entries(&mut text, kernel);
    Variant::all(kernel).for_each(|variant| pair_entry(&mut text, kernel, variant));
    if kernel.schedule.products == Products::TensorCores {
        if products(kernel).iter().any(|product| product.precision == Precision::Bf16) {
            text.push("#define CHECKS_BF16");
        }
        if let Some(sum) = tensor_sums(kernel).first() {
            text.push(format!("#define CHECKS_SUMS {:?}", sum.precision));
        }
        text.push_verbatim(include_str!("tensor_check.h"));
    }
    if kernel.support.is_some() {
        text.push_verbatim(include_str!("sort.h"));
    }
    text.finish()
}

/// The entry point that does the work when N is large.
pub fn tall_source(kernel: &KernelIr) -> String {
    let mut text = prelude(kernel);
    Variant::all(kernel).take(1).for_each(|variant| pair_entry(&mut text, kernel, variant));
    text.finish()
}

fn prelude(kernel: &KernelIr) -> Text {
    let mut text = Text::default();
    text.push(format!(
        "#define WRITTEN_WORDS {WRITTEN_WORDS}\n#define WORDS {}",
        Ty::Double.slots(kernel.pairs.function.dtype)
    ));
    text.push_verbatim(include_str!("gpu.h"));
    let headers = [
        (statements::has_heap(&kernel.pairs.function), include_str!("../heap.h")),
        (has_thresholds(kernel), include_str!("thresholds.h")),
        (kernel.support.is_some(), include_str!("selected.h")),
        (kernel.schedule.staged_columns.is_some(), include_str!("port_tile.h")),
        (kernel.schedule.products == Products::TensorCores, include_str!("tensor.h")),
        (!tensor_sums(kernel).is_empty(), include_str!("tensor_sums.h")),
    ];
    headers.into_iter().filter(|header| header.0).for_each(|header| text.push_verbatim(header.1));
    text
}

/// `pack` and `finish`, with the functions that they call.
fn point_entries(text: &mut Text, kernel: &KernelIr) {
    let [once, rows, columns, finish] = PointEntry::ALL.map(|entry| inline_words(entry.entry_point(kernel)));
    text.push(format!(
        "struct Pack {{ Points<{once}> once; Points<{rows}> pack_rows; Points<{columns}> pack_columns; }};"
    ));
    if has_short_once(kernel) {
        let nest = ThreadNest {
            kernel,
            entry_point: &kernel.once,
            entry: Some(PointEntry::Once),
            rows: 1,
            has_subwarp: false,
        };
        text.push("INLINE void compute_params(const long long *ports, long long batch, real *packed_0) {\nconst long long point_0 = 0, index_0 = 0;");
        nest.declare_ports(text);
        statements::print(text, &kernel.once.function, 1, &nest);
        text.push("}");
    }
    let existing = || PointEntry::ALL.into_iter().filter(|entry| entry.exists(kernel));
    existing().for_each(|entry| point_function(text, kernel, entry));
    let head = |name, last| {
        format!(
            "\nextern \"C\" __global__ void __launch_bounds__({POINT_THREADS}) {name}(long long first_batch, const real *all_params,
            real *all_state, long long splits, long long split_size, long long only_merges, const IN_PLACE {last}) {{"
        )
    };
    let shared = "first_batch, all_params, all_state, splits, split_size, only_merges";
    text.push(head("pack", "Pack parts".into()) + "\nlong long block = blockIdx.x;");
    for name in existing().filter(|entry| PointEntry::PACKING.contains(entry)).map(PointEntry::name) {
        text.push(format!(
            "if (block < parts.{name}.blocks) return {name}(parts.{name}, block, parts.once.table.start(), {shared});
            block -= parts.{name}.blocks;"
        ));
    }
    text.push("}");
    if PointEntry::Finish.exists(kernel) {
        text.push(
            head("finish", format!("Points<{finish}> own"))
                + &format!("\nfinish_rows(own, blockIdx.x, 0, {shared});\n}}"),
        );
    }
}

/// With an `order`, a point's place differs from its index. A port's lane stride applies to the one, and its column
/// stride to the other.
fn point_function(text: &mut Text, kernel: &KernelIr, entry: PointEntry) {
    let (entry_point, panels) = (entry.entry_point(kernel), kernel.panels);
    let nest = ThreadNest {
        kernel,
        entry_point,
        entry: Some(entry),
        rows: 1,
        has_subwarp: entry.takes_a_subwarp(kernel),
    };
    let reads_params = statements::uses(&entry_point.function, |space| space == Space::Params);
    let params = match entry != PointEntry::Finish && reads_params && has_short_once(kernel) {
        true => format!("real params[{}];\ncompute_params(ports_of_once, batch, params);", panels.params),
        false => format!("const real *params = all_params + (batch - first_batch)*{};", panels.params),
    };
    text.push(format!(
        "
        INLINE void {name}(const Points<{words}> &own, long long block, const long long *ports_of_once, long long first_batch,
        const real *all_params, real *all_state, long long splits, long long split_size, long long only_merges) {{
        const Subwarp subwarp({subwarp_size});
        const long long *ports = own.table.start();
        const long long subwarps = {POINT_THREADS}/subwarp.size, first_lane = block*subwarps + threadIdx.x/subwarp.size;
        real *panel = own.panel, *scratch_0 = own.scratch + in_panel(first_lane, {scratch});
        #pragma unroll 1
        for (long long lane = first_lane; lane < own.lanes; lane += own.blocks*subwarps) {{
        const long long batch = quotient(own.first + lane, own.points), point_0 = own.first + lane - batch*own.points;
        const long long index_0 = own.order ? own.order[lane] : point_0;
        {params}",
        name = entry.name(),
        words = inline_words(entry_point),
        subwarp_size = if nest.has_subwarp { "own.subwarp_size" } else { "1" },
        scratch = entry_point.function.scratch,
    ));
    nest.declare_ports(text);
    let state = format!("all_state + in_panel(lane, {})", panels.state);
    let for_splits = |text: &mut Text, first: usize, pointer: &str, function: &IrFunction| {
        text.push(format!("#pragma unroll 1\nfor (long long split = {first}; split < splits; split++) {{\n{pointer} = {state} + split*split_size;"));
        statements::print(text, function, 1, &nest);
        text.push("}");
    };
    match entry {
        PointEntry::Once => text.push(format!("real *packed_0 = panel + lane*{};", panels.params)),
        PointEntry::PackColumns => text.push(format!("real *packed_0 = panel + lane*{};", panels.columns)),
        PointEntry::PackRows => {
            for_splits(text, 0, "real *state_0", &kernel.start);
            text.push(format!("real *packed_0 = panel + in_panel(lane, {});", panels.rows));
        }
        PointEntry::Finish => {
            text.push(format!("real *state_0 = {state};"));
            for_splits(text, 1, "const real *other_0", &kernel.merge);
            text.push("if (only_merges) continue;");
        }
    }
    statements::print(text, &entry_point.function, 1, &nest);
    text.push("}\n}");
}

fn pair_entry(text: &mut Text, kernel: &KernelIr, variant: Variant) {
    let (function, panels, rows) = (&kernel.pairs.function, kernel.panels, variant.rows(kernel));
    let has_subwarp = kernel.rows.is_none() && !kernel.ranks && statements::suits_a_subwarp(function);
    let nest = ThreadNest { kernel, entry_point: &kernel.pairs, entry: None, rows, has_subwarp };
    text.push(format!(
        "
        extern \"C\" __global__ void __launch_bounds__({threads}{blocks}) {name}(
        const real *__restrict__ all_params, const real *__restrict__ all_rows, const real *__restrict__ all_columns,
        real *__restrict__ all_state, real *__restrict__ all_scratch, long long split_size, const IN_PLACE Pairs<{words}> pairs) {{
        const Work &work = pairs.work;
        const long long *ports = pairs.table.start();
        const int THREADS = {threads}, ROWS = {rows};
        {places}
        __builtin_assume((unsigned long long)all_columns%16 == 0);",
        name = variant.name(),
        threads = variant.threads(),
        words = inline_words(&kernel.pairs),
        // Around calls and many sums, the compiler would spill to fit one more block on a multiprocessor.
        blocks = if kernel.ranks || kernel.schedule.sums != WideSums::None { ", 1" } else { "" },
        places = match kernel.schedule.products {
            Products::TensorCores => "const int own = threadIdx.x%4, first_row = threadIdx.x/32*8*ROWS + threadIdx.x%32/4, ROW_STEP = 8;",
            _ if has_subwarp => "const Subwarp subwarp(LANES);\nconst int own = 0, first_row = threadIdx.x/LANES, ROW_STEP = THREADS;",
            _ => "const int own = 0, first_row = threadIdx.x, ROW_STEP = THREADS;",
        },
    ));
    let tile = Tile::of(kernel);
    match tile.buffering {
        Buffering::None => {}
        Buffering::Single => text.push(format!("__shared__ __align__(16) real tile[{}];", tile.slots)),
        Buffering::Double => text.push("extern __shared__ __align__(16) real tiles[];\nint turn = 0;"),
    }
    if kernel.schedule.piece.is_some() {
        text.push(format!("__shared__ Stages<{}> stages;", tile.columns));
    }
    for (space, dim) in tile::staged_ports(kernel) {
        let (row_tile, name) = (variant.row_tile(kernel), nest::port_name(space));
        text.push(format!("__shared__ PortTile<THREADS, {row_tile}, {}, {dim}> {name}_tile;", tile.columns));
    }
    text.push(format!(
        "for (long long number = blockIdx.x; number < work.count; number += gridDim.x) {{
        const Item item = work.item(number);
        const long long batch = item.batch;
        const real *params = all_params + item.element*{};",
        panels.params
    ));
    nest.declare_ports(text);
    let uses = |space| statements::uses(function, |used| panel_name(used) == panel_name(space));
    for row in 0..rows {
        // A thread past the end of the row tile repeats the last row, and stores nothing.
        text.push(format!(
            "const bool live_{row} = first_row + {row}*ROW_STEP < item.lanes;
            const long long place_{row} = live_{row} ? first_row + {row}*ROW_STEP : item.lanes - 1, point_{row} = item.row + place_{row};
            const real *rows_{row} = all_rows + in_panel(item.lane + place_{row}, {});
            real *state_{row} = all_state + (item.split*{spread} + own)*split_size + in_panel(item.lane + place_{row}, {});",
            panels.rows, panels.state, spread = kernel.schedule.spread(),
        ));
        if uses(Space::Scratch(0)) || has_flags(kernel) {
            let thread = if has_subwarp { "first_row" } else { "threadIdx.x" };
            let lane = format!("((long long)blockIdx.x*{rows} + {row})*THREADS + {thread}");
            text.push(format!(
                "real *scratch_{row} = all_scratch + in_panel({lane}, {});",
                pair_scratch(kernel)
            ));
        }
        if has_flags(kernel) {
            text.push(format!("int flagged_{row} = 0;"));
        }
        if has_thresholds(kernel) {
            let (fewest, slots) = (FEWEST_SHARING / kernel.schedule.spread(), panels.state);
            text.push(format!("real *thresholds_{row} = work.splits < {fewest} ? 0 : all_state + in_panel(item.lane + place_{row}, {slots});"));
        }
    }
    for product in products(kernel).into_iter().filter(|product| !product.is_streamed) {
        let (TensorProduct { number, len, precision, .. }, is_held) =
            (product, kernel.schedule.holds_operands);
        let starts = row_starts(rows, product.rows);
        text.push(format!(
            "const ShortProduct<{precision:?}, ROWS, {len}, {is_held}> factors{number}({starts});"
        ));
    }
    for TensorSum { number, precision, len, .. } in tensor_sums(kernel) {
        text.push(format!("TensorSums<{precision:?}, ROWS, {len}> sums{number};"));
    }
    statements::print(text, function, rows, &nest);
    text.push("}\n}");
}
