//! Prints a body as statements. It spells, and decides nothing: the preludes define the functions that it names.

use crate::body::{Body, Instr, Op, Place, Reg, Scope, Space, Ty};
use crate::float::Dtype;

/// Indented lines of source.
#[derive(Default)]
pub struct Text {
    text: String,
    depth: usize,
}

impl Text {
    /// Adds lines, and follows their braces.
    pub fn push(&mut self, lines: impl AsRef<str>) {
        for line in lines.as_ref().lines().map(str::trim) {
            self.depth -= usize::from(line.starts_with('}'));
            self.text.extend(std::iter::repeat_n("  ", if line.is_empty() { 0 } else { self.depth }));
            self.text.push_str(line);
            self.text.push('\n');
            self.depth += usize::from(line.ends_with('{'));
        }
    }

    pub fn push_verbatim(&mut self, text: &str) {
        self.text.push_str(text);
    }

    pub fn finish(self) -> String {
        self.text
    }
}

/// What differs between the loop nests.
pub trait Nest {
    /// The address of a place for one of the rows, and the distance from there to the next slot.
    fn address(&self, place: &Place, row: usize) -> (String, &'static str);
    /// The lines that open a scope over tiles or columns, with one brace.
    fn open(&self, scope: Scope) -> String;

    fn load(&self, place: &Place, row: usize, ty: Ty) -> String {
        load_from_panel(self.address(place, row), place, ty)
    }

    fn store(&self, place: &Place, row: usize, ty: Ty, value: &str) -> String {
        store_to_panel(self.address(place, row), ty, value)
    }

    /// What goes before a statement that writes to the state or to a port.
    fn guard(&self, _row: usize) -> String {
        String::new()
    }
}

pub fn load_from_panel((address, next): (String, &str), place: &Place, ty: Ty) -> String {
    match (matches!(place.space, Space::Params | Space::Columns), ty) {
        (true, Ty::Double) => format!("splat_d(join_at({address}, 1))"),
        (true, _) => format!("splat(*({address}))"),
        (false, Ty::Double) => format!("load_d({address}, {next})"),
        (false, _) => format!("load({address})"),
    }
}

pub fn store_to_panel((address, next): (String, &str), ty: Ty, value: &str) -> String {
    if ty == Ty::Double {
        format!("store_d({address}, {next}, {value});")
    } else {
        format!("store({address}, {value});")
    }
}

/// The name of the pointer to a lane's part of a panel, without the row.
pub fn panel_name(space: Space) -> &'static str {
    match space {
        Space::Params => "params",
        Space::Columns => "column",
        Space::Rows => "rows",
        Space::Packed => "packed",
        Space::State => "state",
        Space::Other => "other",
        Space::Scratch(_) => "scratch",
        Space::Input(_) => "input",
        Space::Output(_) => "output",
        Space::Product(_) => "product",
    }
}

pub fn uses(body: &Body, wanted: impl Fn(Space) -> bool) -> bool {
    body.instrs.iter().any(|instr| match instr {
        Instr::Load(_, place) | Instr::Store(place, _) => wanted(place.space),
        Instr::Offer { .. } => wanted(Space::State),
        _ => false,
    })
}

pub fn has_heap(body: &Body) -> bool {
    body.instrs.iter().any(|instr| matches!(instr, Instr::Offer { .. }))
}

fn constant(value: f64, ty: Ty, dtype: Dtype) -> String {
    let single = ty == Ty::Real && dtype == Dtype::F32;
    let number = match value {
        _ if value.is_nan() => "NOT_A_NUMBER".into(),
        f64::INFINITY => "INFINITE".into(),
        f64::NEG_INFINITY => "-INFINITE".into(),
        _ if single => format!("{:?}f", value as f32),
        _ => format!("{value:?}"),
    };
    format!("splat{}({number})", if ty == Ty::Double { "_d" } else { "" })
}

fn expression(op: Op, args: &[String], ty: Ty, dtype: Dtype) -> String {
    let infix = |symbol| format!("{} {symbol} {}", args[0], args[1]);
    let call =
        |name: &str| format!("{name}{}({})", if ty == Ty::Double { "_d" } else { "" }, args.join(", "));
    match op {
        Op::Neg => format!("-{}", args[0]),
        Op::Add => infix("+"),
        Op::Sub => infix("-"),
        Op::Mul => infix("*"),
        Op::Div => infix("/"),
        Op::Less => infix("<"),
        Op::LessEq => infix("<="),
        Op::Equal => infix("=="),
        Op::NotEqual => infix("!="),
        Op::NotLess => format!("INVERT({})", infix("<")),
        Op::And => infix("&"),
        Op::Or => infix("|"),
        Op::Abs => call("absolute"),
        Op::Floor => call("round_down"),
        Op::Sqrt => call("root"),
        Op::LooseDiv => call("loose_divide"),
        Op::LooseSqrt => call("loose_root"),
        Op::Fma => call("fused"),
        Op::MulAdd => call("mul_add"),
        Op::Min => call("lesser"),
        Op::Max => call("greater"),
        Op::Select => call("pick"),
        Op::Widen => call("widen"),
        Op::Narrow => call("narrow"),
        Op::Word(word) => format!("word_of({}, {word})", args[0]),
        Op::CopySign => call("with_sign"),
        Op::Fract => call("fraction"),
        Op::Scale => call("scale"),
        Op::Exponent => call("exponent"),
        Op::Mantissa => call("mantissa"),
        Op::Call(function) => {
            format!("CALL({}{}, {})", function.name(), dtype.pick("f", ""), args.join(", "))
        }
        Op::Poly(coefficients) => {
            let mut terms = coefficients.0.iter().map(|&coefficient| constant(coefficient, ty, dtype));
            let highest = terms.next().unwrap_or_default();
            terms.fold(highest, |sum, term| format!("mul_add({sum}, {}, {term})", args[0]))
        }
    }
}

/// An innermost loop of up to this many statements may be unrolled.
const MOST_UNROLLED: usize = 128;

/// Whether these scopes are on the usual path of a group of several columns.
fn runs_for_each_pair(open: &[Scope]) -> bool {
    open.iter().any(|scope| matches!(scope, Scope::Columns(2..)))
        && !open.iter().any(|scope| matches!(scope, Scope::Any(_)))
}

/// Prints each varying instruction once for each of `rows` rows, and each uniform one once.
pub fn print(text: &mut Text, body: &Body, rows: usize, nest: &impl Nest) {
    let mut open = Vec::new();
    let mut declared = vec![false; body.regs.len()];
    let name =
        |reg: Reg, row: usize| if body.reg(reg).varying { format!("{reg}_{row}") } else { reg.to_string() };
    for (position, instr) in body.instrs.iter().enumerate() {
        if let Some(reg) = instr.written() {
            let info = body.reg(reg);
            let ty = match info.ty {
                _ if std::mem::replace(&mut declared[reg.index()], true) => "",
                Ty::Real => "real ",
                Ty::Double => "wide ",
                Ty::Mask => "mask ",
            };
            for row in 0..if info.varying { rows } else { 1 } {
                let value = match instr {
                    Instr::Const(_, value) => constant(*value, info.ty, body.dtype),
                    Instr::Op(_, op, args) => expression(
                        *op,
                        &args.iter().map(|&arg| name(arg, row)).collect::<Vec<_>>(),
                        info.ty,
                        body.dtype,
                    ),
                    Instr::Count(_, index) => format!("splat((scalar)({index}))"),
                    Instr::Load(_, place) => nest.load(place, row, info.ty),
                    _ => name(instr.read()[0], row),
                };
                text.push(format!("{ty}{} = {value};", name(reg, row)));
            }
            continue;
        }
        match *instr {
            Instr::Begin(scope) => open.push(scope),
            Instr::End => drop(open.pop()),
            _ => {}
        }
        match *instr {
            Instr::Store(ref place, value) => {
                for row in 0..rows {
                    let guard =
                        if let Space::Scratch(_) = place.space { String::new() } else { nest.guard(row) };
                    text.push(guard + &nest.store(place, row, body.reg(value).ty, &name(value, row)));
                }
            }
            Instr::Offer { ref heap, len, mask, value, index } => {
                for row in 0..rows {
                    let (heap, _) = nest.address(&Place::new(Space::State, heap.clone()), row);
                    let [mask, value, index] = [mask, value, index].map(|reg| name(reg, row));
                    text.push(format!("{}offer({heap}, {len}, {mask}, {value}, {index});", nest.guard(row)));
                }
            }
            Instr::Begin(Scope::Count(counter, extent)) => {
                let inside = body.instrs[position + 1..]
                    .iter()
                    .position(|instr| matches!(instr, Instr::Begin(_) | Instr::End));
                let is_small = inside.is_some_and(|len| {
                    body.instrs[position + 1 + len] == Instr::End && len * rows <= MOST_UNROLLED
                });
                let hint = if is_small && runs_for_each_pair(&open) { "INNER_LOOP" } else { "LOOP" };
                text.push(format!(
                    "{hint} for (counter {counter} = 0; {counter} < {extent}; {counter}++) {{"
                ));
            }
            Instr::Begin(Scope::Any(mask)) => {
                let masks: Vec<String> =
                    (0..if body.reg(mask).varying { rows } else { 1 }).map(|row| name(mask, row)).collect();
                text.push(format!("if (__builtin_expect(any_lane({}), 0)) {{", masks.join(" | ")));
            }
            Instr::Begin(scope) => text.push(nest.open(scope)),
            // The nest does it as it opens the group, while all of a warp's threads are still together.
            Instr::Multiply { .. } => {}
            _ => text.push("}"),
        }
    }
}
