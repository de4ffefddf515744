//! The CPU's pair kernel, in C with vector types. Rows sit in the lanes of vectors, and columns are broadcast.

use keopsc_runtime::cpu::Level;

use super::statements::{self, Nest, Text, panel_name};
use crate::body::{Body, Panels, Place, Scope, Space, Ty};
use crate::cpu::frame::{LANES, TILE};
use crate::lower::Pass;

/// They interleave the rows' chains of operations, which is worth up to a third. Clang does that unasked.
pub const GCC_FLAGS: [&str; 2] = ["-fschedule-insns", "-fsched-pressure"];

/// The engines write each fused multiply-add themselves, so the compiler must add none.
pub fn flags(level: Level) -> Vec<String> {
    let flags =
        ["-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-w", "-shared", "-fPIC"];
    flags.into_iter().chain(GCC_FLAGS).chain(level.march_flag()).map(String::from).collect()
}

struct VectorNest<'a> {
    panels: Panels,
    input_offsets: &'a [usize],
    output_offsets: &'a [usize],
}

impl Nest for VectorNest<'_> {
    fn address(&self, place: &Place, row: usize) -> (String, &'static str) {
        let in_port = |offsets: &[usize], port: u32| {
            let slots = offsets[offsets.len() - 1];
            format!("j*{slots} + {}", place.index.clone() + (offsets[port as usize] + place.column * slots))
        };
        let index = match place.space {
            Space::Params => return (format!("params + {}", place.index), "1"),
            Space::Columns => {
                return (
                    format!("column + {}", place.index.clone() + place.column * self.panels.columns),
                    "1",
                );
            }
            Space::Input(port) => in_port(self.input_offsets, port),
            Space::Output(port) => in_port(self.output_offsets, port),
            _ => place.index.to_string(),
        };
        (format!("{}_{row} + LANES*({index})", panel_name(place.space)), "LANES")
    }

    fn open(&self, scope: Scope) -> String {
        match scope {
            Scope::Columns(group) => format!(
                "LOOP for (; j + {group} <= end; j += {group}) {{\nconst scalar *column = all_columns + j*{};",
                self.panels.columns
            ),
            _ => format!(
                "for (long j = 0; j < columns;) {{\nconst long end = columns - j < {TILE} ? columns : j + {TILE};"
            ),
        }
    }
}

pub fn source(pass: &Pass, level: Level) -> String {
    let body = &pass.pairs.body;
    let mut text = Text::default();
    text.push(format!(
        "#define BYTES {}\n#define WORDS {}\n#define LANES {LANES}L",
        level.vector_bytes(),
        Ty::Double.slots(body.dtype)
    ));
    text.push_verbatim(include_str!("cpu.h"));
    if statements::has_heap(body) {
        text.push_verbatim(include_str!("heap.h"));
    }
    text.push(
        "
        void pairs(long lanes, long columns, const scalar *restrict params, const scalar *restrict all_rows,
        const scalar *restrict all_columns, const scalar *restrict all_input, scalar *restrict all_output,
        scalar *restrict all_state, scalar *restrict all_scratch) {
        long lane = 0;",
    );
    for &rows in &[pass.schedule.rows, 1][usize::from(pass.schedule.rows == 1)..] {
        band(&mut text, body, pass.panels, rows);
    }
    text.push("}");
    text.finish()
}

/// A loop that takes `rows` vectors of rows at a time, as long as the last of them has a row.
fn band(text: &mut Text, body: &Body, panels: Panels, rows: usize) {
    let (input_offsets, output_offsets) = (body.port_offsets(&body.inputs), body.port_offsets(&body.outputs));
    let for_each_column = |offsets: &[usize]| format!("columns*{}", offsets[offsets.len() - 1]);
    text.push(format!("for (; lane + {}*WIDTH < lanes; lane += {rows}*WIDTH) {{", rows - 1));
    for (space, slots) in [
        (Space::Rows, panels.rows.to_string()),
        (Space::State, panels.state.to_string()),
        (Space::Scratch(0), body.scratch.to_string()),
        (Space::Input(0), for_each_column(&input_offsets)),
        (Space::Output(0), for_each_column(&output_offsets)),
    ] {
        let name = panel_name(space);
        let qualifier = if matches!(space, Space::Rows | Space::Input(_)) { "const " } else { "" };
        // Every step uses the same scratch memory, which so stays in the cache.
        let first = if let Space::Scratch(_) = space { "0" } else { "lane" };
        for row in (0..rows).filter(|_| statements::uses(body, |used| panel_name(used) == name)) {
            let lane = format!("({first} + {row}*WIDTH)");
            text.push(format!(
                "{qualifier}scalar *{name}_{row} = all_{name} + {lane}/LANES*LANES*{slots} + {lane}%LANES;"
            ));
        }
    }
    statements::print(
        text,
        body,
        rows,
        &VectorNest { panels, input_offsets: &input_offsets, output_offsets: &output_offsets },
    );
    text.push("}");
}
