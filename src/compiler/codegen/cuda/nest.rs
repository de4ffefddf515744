//! The loops that a GPU thread runs a function in, and the addresses that it finds there.

use super::tile::{Buffering, MOST_TERMS, Tile, staged_ports};
use super::{FLAGGED_COLUMNS, PointEntry, products, row_starts, tensor_sums};
use crate::compiler::codegen::statements::{Nest, Text, load_from_panel, panel_name, store_to_panel};
use crate::compiler::graph::Array;
use crate::compiler::ir::{Instr, Place, Port, Scope, Space, TensorProduct, TensorSum, Ty};
use crate::compiler::lower::{EntryPoint, KernelIr};

pub struct ThreadNest<'a> {
    pub kernel: &'a KernelIr,
    pub entry_point: &'a EntryPoint,
    /// `None` for a pair entry point.
    pub entry: Option<PointEntry>,
    pub rows: usize,
    pub has_subwarp: bool,
}

pub fn port_name(space: Space) -> String {
    let (Space::Input(port) | Space::Output(port)) = space else { unreachable!("it is a port") };
    format!("{}{port}", panel_name(space))
}

impl ThreadNest<'_> {
    fn port(&self, place: &Place, row: usize) -> String {
        let (name, index) = (port_name(place.space), &place.index);
        if self.entry.is_some() {
            return format!("{name}.at(point_{row}, index_0, {index})");
        }
        let column = format!("j + own + {}", place.column * self.kernel.schedule.spread());
        let direct = format!("{name}.at(point_{row}, first_column + {column}, {index})");
        match staged_ports(self.kernel).any(|(space, _)| space == place.space) {
            true => format!("(is_in_tile ? {name}_tile.at(place_{row}, {column}, {index}) : {direct})"),
            false => direct,
        }
    }

    /// Statements that call a method of the tiles of the inputs, or of the outputs.
    fn move_ports(&self, are_inputs: bool) -> String {
        let ports =
            staged_ports(self.kernel).filter(|(space, _)| matches!(space, Space::Input(_)) == are_inputs);
        let method = if are_inputs { "read" } else { "write" };
        ports
            .map(|(space, _)| {
                format!("\n{0}_tile.{method}({0}, item, first_column, count);", port_name(space))
            })
            .collect()
    }

    /// Slots from one column of the tile to the next.
    fn tile_record(&self) -> usize {
        match Tile::of(self.kernel).buffering {
            Buffering::None => self.kernel.panels.columns,
            _ => self.kernel.hot_columns,
        }
    }

    /// The columns of a plain sum: as many whole pieces as give each thread no more terms than it may add up.
    fn summed_columns(&self) -> usize {
        let piece = Tile::of(self.kernel).columns;
        MOST_TERMS * self.kernel.schedule.spread() / piece * piece
    }

    fn open_tile(&self) -> String {
        let columns = match self.kernel.support {
            Some(_) => "Selected selected(work, item, point_0, interval); selected.at < selected.end;".into(),
            None => format!(
                "long long first = work.first_of(item, interval), end = work.end_of(item, interval); first < end; first += {}",
                self.summed_columns()
            ),
        };
        format!(
            "for (long long interval = item.interval; interval < item.end_interval; interval++)\nfor ({columns}) {{"
        )
    }

    /// Brings a piece of columns into shared memory.
    fn fill(&self) -> String {
        let (record, hot, Tile { columns, buffering, slots }) =
            (self.kernel.panels.columns, self.kernel.hot_columns, Tile::of(self.kernel));
        let for_each_word = 16 / self.kernel.pairs.function.dtype.bytes();
        let (word, each) = if hot % for_each_word == 0 { ("int4", for_each_word) } else { ("real", 1) };
        let (record_words, words, inputs) = (record / each, hot / each, self.move_ports(true));
        let from = if hot == record { "k".into() } else { format!("k/{words}*{record_words}LL + k%{words}") };
        let has_ports = staged_ports(self.kernel).next().is_some();
        match buffering {
            Buffering::None if has_ports => format!("const real *tile = records;\n__syncthreads();{inputs}\n__syncthreads();"),
            Buffering::None => "const real *tile = records;".into(),
            Buffering::Single => format!(
                "__syncthreads();
                #pragma unroll 2
                for (int k = threadIdx.x; k < count*{words}; k += THREADS) (({word} *)tile)[k] = ((const {word} *)records)[{from}];{inputs}
                __syncthreads();"
            ),
            // Past the barrier, this piece is there and no thread still reads the one before.
            Buffering::Double => format!(
                "real *tile = tiles + turn*{slots};
                turn ^= 1;
                if (start == work.first_of(item, interval)) copy_async<THREADS, {words}, {record_words}>(tile, records, count);
                wait_for_copies();
                __syncthreads();
                copy_async<THREADS, {words}, {record_words}>(tiles + turn*{slots}, records + {columns}*{record}LL, min(end - start - count, {columns}LL));{inputs}{}",
                if inputs.is_empty() { "" } else { "\n__syncthreads();" }
            ),
        }
    }

    fn open_piece(&self) -> String {
        if self.kernel.support.is_some() {
            return "{".into();
        }
        let (record, tile, fill) = (self.kernel.panels.columns, Tile::of(self.kernel).columns, self.fill());
        let head = match self.summed_columns() {
            columns if columns == tile => "{\nconst long long start = first;".into(),
            columns => format!(
                "#pragma unroll 1
                for (long long start = first; start < min(end, first + {columns}); start += {tile}) {{"
            ),
        };
        let streamed = products(self.kernel).into_iter().filter(|product| product.is_streamed).map(|product| {
            let TensorProduct { number, rows, columns, len, precision, .. } = product;
            format!(
                "\nStreamedProduct<{precision:?}, THREADS, ROWS, {tile}, {len}> factors{number}(stages, {}, records + {columns}, {record}, count);",
                row_starts(self.rows, rows)
            )
        });
        let streamed: String = streamed.collect();
        format!(
            "{head}
            const int count = min(end - start, {tile}LL);
            const long long first_column = start + item.shift;
            const real *records = all_columns + start*{record};
            {fill}{streamed}
            const real *group = tile;
            const bool is_in_tile = true;
            int left = count;"
        )
    }

    /// With tensor cores, the four threads that share rows take every fourth column, from `own` on.
    fn open_group(&self, group: usize) -> String {
        let (spread, record) = (self.kernel.schedule.spread(), self.tile_record());
        if self.kernel.support.is_some() {
            return format!(
                "LOOP for (int left = {MOST_TERMS}, j; left > 0 && selected.next(j); left--) {{
                const long long first_column = item.shift;
                const real *records = all_columns, *group = records + j*{record}LL, *column = group;"
            );
        }
        let step = group * spread;
        let needed = if group == 1 { 1 } else { step };
        let mut lines = format!(
            "#pragma unroll 1
            for (; left >= {needed}; left -= {step}, group += {}) {{
            const int j = count - left;
            const real *column = group + own*{record};",
            step * record,
        );
        for TensorProduct { number, columns, is_streamed, .. } in products(self.kernel) {
            let call = match is_streamed {
                true => format!("take(product{number})"),
                false => format!("multiply(product{number}, group + {columns}, {record}, left)"),
            };
            lines += &format!("\nreal product{number}[ROWS][{group}];\nfactors{number}.{call};");
        }
        lines
            + if needed < step && tensor_sums(self.kernel).is_empty() {
                "\nif (own >= left) continue;"
            } else {
                ""
            }
    }

    /// An entry of a row's list of flagged columns, which are counted from the start of the panel.
    fn flagged(&self, row: usize, entry: &str) -> String {
        format!("*(int *)(scratch_{row} + LANES*({}LL + {entry}))", self.kernel.pairs.function.scratch)
    }

    /// The column has left shared memory by now, so these names hide those of the tile.
    fn open_flagged(&self, row: usize) -> String {
        format!(
            "#pragma unroll 1
            while (flagged_{row} > 0) {{
            const int j = {}, own = 0;
            const bool is_in_tile = false;
            const long long first_column = item.shift;
            const real *records = all_columns, *column = records + j*{}LL;",
            self.flagged(row, &format!("--flagged_{row}")),
            self.kernel.panels.columns,
        )
    }

    /// Threads that share their rows may have parted in the last few columns of a piece, and cannot vote there.
    fn open_full(&self, outer: &[Scope]) -> String {
        let counts = (0..self.rows).map(|row| format!("flagged_{row}"));
        let is_full = format!("({}) >= {FLAGGED_COLUMNS}", counts.collect::<Vec<_>>().join(" | "));
        match outer.contains(&Scope::Columns(1)) && self.kernel.schedule.spread() > 1 {
            true => format!("if (__builtin_expect({is_full}, 0)) {{"),
            false => format!("if (__builtin_expect(__any_sync(~0u, {is_full}), 0)) {{"),
        }
    }

    pub fn declare_ports(&self, text: &mut Text) {
        let mut number = 0;
        let function = &self.entry_point.function;
        for (name, qualifier, ports, arrays) in [
            ("input", "const ", &function.inputs, &self.entry_point.sources),
            ("output", "", &function.outputs, &self.entry_point.sinks),
        ] {
            for (port, (Port { ty, .. }, array)) in ports.iter().zip(arrays).enumerate() {
                let element = if *ty == Ty::Double { "long long" } else { "real" };
                if *array != Array::Position {
                    text.push(format!(
                        "const Port<{qualifier}{element}> {name}{port}(ports, {number}, batch);"
                    ));
                } else {
                    text.push(format!("const long long {name}{port} = first_position(ports, {number});"));
                }
                number += 1;
            }
        }
    }
}

impl Nest for ThreadNest<'_> {
    fn address(&self, place: &Place, row: usize) -> (String, &'static str) {
        let (name, column) = (panel_name(place.space), place.column * self.kernel.schedule.spread());
        match place.space {
            Space::Params => (format!("params + {}", place.index), "1"),
            Space::Columns if (place.index.offset as usize) < self.kernel.hot_columns => {
                (format!("column + {}", place.index.clone() + column * self.tile_record()), "1")
            }
            Space::Columns => (
                format!("records + (j + own + {column})*{}LL + {}", self.kernel.panels.columns, place.index),
                "1",
            ),
            Space::Quarter => (format!("state_{row} + (long long)LANES*(own + {})", place.index), "LANES"),
            Space::Packed if self.entry != Some(PointEntry::PackRows) => {
                (format!("packed_0 + {}", place.index), "1")
            }
            _ => (format!("{name}_{row} + (long long)LANES*({})", place.index), "LANES"),
        }
    }

    fn flag(&self, row: usize, column: usize, mask: &str) -> String {
        let (entry, column) =
            (self.flagged(row, &format!("flagged_{row}++")), column * self.kernel.schedule.spread());
        format!("if ({mask}) {entry} = (int)start + j + own + {column};")
    }

    /// A thread that is alone with a point or a pair waits for each load. The last few columns are not worth the code.
    fn loop_hint(&self, outer: &[Scope], inside: &[Instr]) -> &'static str {
        let is_alone =
            outer.iter().any(|scope| scope.picks_a_column()) && !outer.contains(&Scope::Columns(1));
        match inside.iter().all(|instr| instr.written().is_some()) {
            true if self.entry.is_some() => "POINT_LOOP",
            true if is_alone => "INNER_LOOP",
            _ => "LOOP",
        }
    }

    fn has_subwarp(&self) -> bool {
        self.has_subwarp
    }

    fn open(&self, scope: Scope, outer: &[Scope], row: usize) -> String {
        match scope {
            Scope::Flagged => self.open_flagged(row),
            // A column that was picked already is the only one of its group, and may have left the tile.
            Scope::Chosen(_) if outer.iter().any(|scope| scope.picks_a_column()) => String::new(),
            Scope::Chosen(_) => format!(
                "const int own = threadIdx.x%{spread} + chosen*{spread};\nconst real *column = group + own*{}LL;",
                self.tile_record(),
                spread = self.kernel.schedule.spread(),
            ),
            Scope::Present => "if (own < left) {".into(),
            Scope::Full => self.open_full(outer),
            Scope::Columns(group) => self.open_group(group),
            Scope::Pieces => self.open_piece(),
            _ => self.open_tile(),
        }
    }

    fn close(&self, scope: Scope) -> String {
        match self.move_ports(false) {
            outputs if scope == Scope::Pieces && !outputs.is_empty() => format!("__syncthreads();{outputs}"),
            _ => String::new(),
        }
    }

    fn accumulate(&self, sum: TensorSum, columns: usize, [scalars, skips]: [String; 2]) -> String {
        let (TensorSum { number, dim, operand, column, guards: [by_scalar, by_vector], .. }, record) =
            (sum, self.kernel.panels.columns);
        format!(
            "real scalars{number}[ROWS][{columns}] = {scalars};
            const mask skips{number}[ROWS][{columns}] = {skips};
            sums{number}.fall_back<{dim}, {}, {by_scalar}, {by_vector}>(scalars{number}, skips{number}, {}, records + j*{record}LL + {column}, {record});
            sums{number}.add(scalars{number}, group + {operand}, {}, left);",
            sum.row.is_some(),
            row_starts(self.rows, sum.row.unwrap_or(0)), self.tile_record(),
        )
    }

    fn load(&self, place: &Place, row: usize, ty: Ty) -> String {
        match place.space {
            Space::Input(port) if self.entry_point.sources[port as usize] == Array::Position => {
                format!("(input{port} + index_{row})")
            }
            Space::Product(number) => format!("product{number}[{row}][{}]", place.column),
            Space::Sums(number) => format!("sums{number}.at[{row}][{}]", place.index),
            Space::Thresholds(len) => format!("largest_threshold(thresholds_{row}, {}, {len})", place.index),
            Space::Input(_) => self.port(place, row),
            _ => load_from_panel(self.address(place, row), place, ty),
        }
    }

    fn store(&self, place: &Place, row: usize, ty: Ty, value: &str) -> String {
        match place.space {
            Space::Output(_) => format!("{} = {value};", self.port(place, row)),
            Space::Sums(_) => format!("{} = {value};", self.load(place, row, ty)),
            _ => store_to_panel(self.address(place, row), ty, value),
        }
    }

    fn guard(&self, row: usize) -> String {
        if self.entry.is_some() { String::new() } else { format!("if (live_{row}) ") }
    }
}
