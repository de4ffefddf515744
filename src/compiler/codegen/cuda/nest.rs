//! The loops that a GPU thread runs a function in, and the addresses that it finds there.

use super::{FLAGGED_COLUMNS, PointEntry, TILE, products, row_starts, tile};
use crate::compiler::codegen::statements::{Nest, Text, load_from_panel, panel_name, store_to_panel};
use crate::compiler::graph::Array;
use crate::compiler::ir::{Instr, Place, Port, Scope, Space, TensorProduct, Ty};
use crate::compiler::lower::{EntryPoint, KernelIr};

pub struct ThreadNest<'a> {
    pub kernel: &'a KernelIr,
    pub entry_point: &'a EntryPoint,
    /// `None` for a pair entry point.
    pub entry: Option<PointEntry>,
    pub rows: usize,
    pub has_subwarp: bool,
}

impl ThreadNest<'_> {
    fn port(&self, place: &Place, port: u32, row: usize) -> String {
        let column = if self.entry.is_some() {
            "index_0".into()
        } else {
            format!("first_column + j + own + {}", place.column * self.kernel.schedule.spread())
        };
        format!("{}{port}.at(point_{row}, {column}, {})", panel_name(place.space), place.index)
    }

    /// Slots from one column of the tile to the next.
    fn tile_record(&self) -> usize {
        if tile(self.kernel).1 { self.kernel.hot_columns } else { self.kernel.panels.columns }
    }

    /// The columns of a plain sum: as many whole pieces as give each thread no more terms than it may add up.
    fn summed_columns(&self) -> usize {
        let piece = tile(self.kernel).0;
        TILE * self.kernel.schedule.spread() / piece * piece
    }

    fn open_tile(&self) -> String {
        format!(
            "for (long long interval = item.interval; interval < item.end_interval; interval++)
            for (long long first = work.first_of(item, interval), end = work.end_of(item, interval); first < end; first += {}) {{",
            self.summed_columns()
        )
    }

    fn open_piece(&self) -> String {
        let (record, hot, (tile, shared)) =
            (self.kernel.panels.columns, self.kernel.hot_columns, tile(self.kernel));
        let for_each_word = 16 / self.kernel.pairs.function.dtype.bytes();
        let (word, each) = if hot % for_each_word == 0 { ("int4", for_each_word) } else { ("real", 1) };
        let (record_words, words) = (record / each, hot / each);
        let from = if hot == record { "k".into() } else { format!("k/{words}*{record_words}LL + k%{words}") };
        let fill = match shared {
            true => format!(
                "__syncthreads();
                #pragma unroll 2
                for (int k = threadIdx.x; k < count*{words}; k += THREADS) (({word} *)tile)[k] = ((const {word} *)records)[{from}];
                __syncthreads();"
            ),
            false => "const real *tile = records;".into(),
        };
        let head = match self.summed_columns() {
            columns if columns == tile => "{\nconst long long start = first;".into(),
            columns => format!(
                "#pragma unroll 1
                for (long long start = first; start < min(end, first + {columns}); start += {tile}) {{"
            ),
        };
        let streamed = products(self.kernel).into_iter().filter(|product| product.is_streamed).map(|product| {
            let TensorProduct { number, rows, columns, len, .. } = product;
            format!(
                "\nStreamedProduct<THREADS, ROWS, {tile}, {len}> factors{number}(stages, {}, records + {columns}, {record}, count);",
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
            int left = count;"
        )
    }

    /// With tensor cores, the four threads that share rows take every fourth column, from `own` on.
    fn open_group(&self, group: usize) -> String {
        let (spread, record) = (self.kernel.schedule.spread(), self.tile_record());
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
        lines + if needed < step { "\nif (own >= left) continue;" } else { "" }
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
            Scope::Full => self.open_full(outer),
            Scope::Columns(group) => self.open_group(group),
            Scope::Pieces => self.open_piece(),
            _ => self.open_tile(),
        }
    }

    fn load(&self, place: &Place, row: usize, ty: Ty) -> String {
        match place.space {
            Space::Input(port) if self.entry_point.sources[port as usize] == Array::Position => {
                format!("(input{port} + index_{row})")
            }
            Space::Product(number) => format!("product{number}[{row}][{}]", place.column),
            Space::Input(port) => self.port(place, port, row),
            _ => load_from_panel(self.address(place, row), place, ty),
        }
    }

    fn store(&self, place: &Place, row: usize, ty: Ty, value: &str) -> String {
        match place.space {
            Space::Output(port) => format!("{} = {value};", self.port(place, port, row)),
            _ => store_to_panel(self.address(place, row), ty, value),
        }
    }

    fn guard(&self, row: usize) -> String {
        if self.entry.is_some() { String::new() } else { format!("if (live_{row}) ") }
    }
}
