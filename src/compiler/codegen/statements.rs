//! Prints a function as statements. It spells, and decides nothing: the preludes define the functions that it names.

use std::ops::Range;

use crate::base::Dtype;
use crate::compiler::graph::NARROW;
use crate::compiler::ir::{Counter, Instr, IrFunction, Op, Place, Reg, Scope, Space, TensorSum, Ty};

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
    /// The lines that open a scope over tiles or columns inside the `outer` ones, with one brace. Flagged columns are
    /// those of one row. For a `chosen` column the brace is open already.
    fn open(&self, scope: Scope, outer: &[Scope], row: usize) -> String;
    fn flag(&self, row: usize, column: usize, mask: &str) -> String;

    /// The lines that end such a scope, before its brace.
    fn close(&self, _scope: Scope) -> String {
        String::new()
    }

    /// The statement for an [`Instr::Accumulate`], given arrays of its scalars and its masks, by row and column.
    fn accumulate(&self, _sum: TensorSum, _columns: usize, _arrays: [String; 2]) -> String {
        unreachable!("only a GPU has tensor cores")
    }

    fn load(&self, place: &Place, row: usize, ty: Ty) -> String {
        load_from_panel(self.address(place, row), place, ty)
    }

    fn store(&self, place: &Place, row: usize, ty: Ty, value: &str) -> String {
        store_to_panel(self.address(place, row), ty, value)
    }

    /// A statement to begin an innermost loop with, which serves a group of columns.
    fn prefetch(&self, _loop: (Counter, usize), _inside: &[Instr], _group: usize) -> Option<String> {
        None
    }

    /// A statement to follow each running sum in a loop over components.
    fn after_sum(&self) -> Option<&'static str> {
        None
    }

    /// What goes before a statement that writes to the state or to a port.
    fn guard(&self, _row: usize) -> String {
        String::new()
    }

    /// The macro for a small innermost loop that is not on the usual path of a group of columns.
    fn loop_hint(&self, _outer: &[Scope], _inside: &[Instr]) -> &'static str {
        "LOOP"
    }

    /// Whether a `subwarp` of threads runs each lane. They share the loops that [`is_shared`] holds for, and all compute
    /// the rest.
    fn has_subwarp(&self) -> bool {
        false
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
        Space::State | Space::Quarter => "state",
        Space::Other => "other",
        Space::Scratch(_) => "scratch",
        Space::Expanded => "expanded",
        Space::Input(_) => "input",
        Space::Output(_) => "output",
        Space::Product(_) => "product",
        Space::Sums(_) => "sums",
        Space::Thresholds(_) => "thresholds",
    }
}

pub fn uses(function: &IrFunction, wanted: impl Fn(Space) -> bool) -> bool {
    function.instrs.iter().any(|instr| match instr {
        Instr::Load(_, place)
        | Instr::Store(place, _)
        | Instr::Gather(_, place, ..)
        | Instr::Scatter(place, ..) => wanted(place.space),
        Instr::Offer { .. } => wanted(Space::State),
        _ => false,
    })
}

fn is_shared(function: &IrFunction, scope: Scope, inside: &[Instr]) -> bool {
    matches!(scope, Scope::Count(counter, extent)
        if extent > NARROW && function.has_independent_iterations((counter, extent), inside))
}

/// Whether a subwarp would have work to share.
pub fn suits_a_subwarp(function: &IrFunction) -> bool {
    function.instrs.iter().enumerate().any(|(position, instr)| match *instr {
        Instr::Begin(scope @ Scope::Count(..)) => {
            is_shared(function, scope, rest_of_scope(&function.instrs[position + 1..]))
        }
        _ => false,
    })
}

pub fn has_heap(function: &IrFunction) -> bool {
    function.instrs.iter().any(|instr| matches!(instr, Instr::Offer { .. }))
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
    let horner = |coefficients: &[f64]| {
        let mut terms = coefficients.iter().map(|&coefficient| constant(coefficient, ty, dtype));
        let highest = terms.next().unwrap_or_default();
        terms.fold(highest, |sum, term| format!("mul_add({sum}, {}, {term})", args[0]))
    };
    match op {
        Op::Neg => format!("-{}", args[0]),
        Op::Add => infix("+"),
        Op::Sub => infix("-"),
        Op::Mul => infix("*"),
        Op::Div => infix("/"),
        Op::Less => call("is_less"),
        Op::LessEq => call("is_at_most"),
        Op::Equal => call("is_equal"),
        Op::NotEqual => call("differs"),
        Op::NotLess => call("not_less"),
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
        Op::PackHalves => call("pack_halves"),
        Op::MaxInQuad => call("max_in_quad"),
        Op::AnyInWarp => call("any_in_warp"),
        Op::CopySign => call("with_sign"),
        Op::Fract => call("fraction"),
        Op::Scale => call("scale"),
        Op::ScaleAdd => call("scale_add"),
        Op::PowerOfTwo => call("power_of_two"),
        Op::Exponent => call("exponent"),
        Op::Mantissa => call("mantissa"),
        Op::AddProduct => call("add_product"),
        Op::PushShort => call("push_short"),
        Op::AddShortProducts => call("add_short_products"),
        Op::ShortTotal => call("short_total"),
        Op::Call(function) => {
            format!("CALL({}{}, {})", function.name(), dtype.pick("f", ""), args.join(", "))
        }
        Op::Poly(coefficients) => horner(coefficients.0),
        Op::SquaredPoly(coefficients) => {
            let (root, last) = coefficients.split_squared();
            let [c, d] = last.map(|coefficient| constant(coefficient, ty, dtype));
            format!("mul_add(square_add({}, {c}), {}, {d})", horner(root), args[0])
        }
    }
}

/// An innermost loop of up to this many statements may be unrolled.
const MOST_UNROLLED: usize = 144;

/// The columns of a group of several, if these scopes are on its usual path.
fn group_of_pairs(open: &[Scope]) -> Option<usize> {
    let group = open
        .iter()
        .find_map(|scope| if let &Scope::Columns(group @ 2..) = scope { Some(group) } else { None });
    group.filter(|_| !open.iter().any(|scope| matches!(scope, Scope::Any(_))))
}

/// Prints each varying instruction once for each of `rows` rows, and each uniform one once.
pub fn print(text: &mut Text, function: &IrFunction, rows: usize, nest: &impl Nest) {
    let mut printer = Printer {
        text,
        function,
        nest,
        open: Vec::new(),
        declared: vec![false; function.regs.len()],
        is_in_step: nest.has_subwarp(),
    };
    printer.block(&function.instrs, 0..rows);
}

struct Printer<'a, N> {
    text: &'a mut Text,
    function: &'a IrFunction,
    nest: &'a N,
    open: Vec<Scope>,
    declared: Vec<bool>,
    /// Whether a whole subwarp runs what is being printed.
    is_in_step: bool,
}

/// The instructions up to the end of the scope that they are in.
fn rest_of_scope(instrs: &[Instr]) -> &[Instr] {
    let mut depth = 0;
    let is_inside = |instr: &&Instr| {
        depth += i32::from(matches!(instr, Instr::Begin(_))) - i32::from(matches!(instr, Instr::End));
        depth >= 0
    };
    &instrs[..instrs.iter().take_while(is_inside).count()]
}

impl<N: Nest> Printer<'_, N> {
    fn name(&self, reg: Reg, row: usize) -> String {
        if self.function.reg(reg).varying { format!("{reg}_{row}") } else { reg.to_string() }
    }

    /// The rows that have a copy of the register.
    fn copies(&self, reg: Reg, rows: &Range<usize>) -> Range<usize> {
        if self.function.reg(reg).varying { rows.clone() } else { 0..1 }
    }

    fn block(&mut self, mut instrs: &[Instr], rows: Range<usize>) {
        while let Some((instr, rest)) = instrs.split_first() {
            instrs = rest;
            match (instr, instr.written()) {
                (_, Some(reg)) => self.definition(instr, reg, &rows),
                (&Instr::Begin(scope), _) => {
                    let inside = rest_of_scope(rest);
                    instrs = &rest[inside.len() + 1..];
                    // A branch within a rare branch is seldom needed by two rows, so each has its own.
                    let is_rare = |scope: &Scope| matches!(scope, Scope::Any(_));
                    let is_nested = is_rare(&scope) && self.open.iter().any(is_rare);
                    if (is_nested || scope.picks_a_column()) && rows.len() > 1 {
                        let declared = self.declared.clone();
                        for row in rows.clone() {
                            self.declared.clone_from(&declared);
                            self.scope(scope, inside, row..row + 1);
                        }
                    } else {
                        self.scope(scope, inside, rows.clone());
                    }
                }
                (Instr::Accumulate(sum, columns), _) => {
                    let arrays = [0, 1].map(|part| {
                        let of_row = |row| {
                            Vec::from_iter(columns.iter().map(|column| self.name(column[part], row)))
                                .join(", ")
                        };
                        format!("{{{{{}}}}}", Vec::from_iter(rows.clone().map(of_row)).join("}, {"))
                    });
                    self.text.push(self.nest.accumulate(*sum, columns.len(), arrays));
                }
                _ => rows.clone().for_each(|row| self.effect(instr, row)),
            }
        }
    }

    fn scope(&mut self, scope: Scope, inside: &[Instr], rows: Range<usize>) {
        let is_shared = self.is_in_step && is_shared(self.function, scope, inside);
        self.text.push(match scope {
            Scope::Count(counter, extent) if is_shared => format!(
                "subwarp.meet();
                LOOP for (counter {counter} = subwarp.member; {counter} < {extent}; {counter} += subwarp.size) {{"
            ),
            Scope::Count(counter, extent) => {
                let is_small = inside.len() * rows.len() <= MOST_UNROLLED && !inside.contains(&Instr::End);
                let hint = match is_small {
                    true if group_of_pairs(&self.open).is_some() => "INNER_LOOP",
                    true => self.nest.loop_hint(&self.open, inside),
                    false => "LOOP",
                };
                format!("{hint} for (counter {counter} = 0; {counter} < {extent}; {counter}++) {{")
            }
            Scope::Any(mask) => {
                let masks: Vec<String> = self.copies(mask, &rows).map(|row| self.name(mask, row)).collect();
                format!("if (__builtin_expect(any_lane({}), 0)) {{", masks.join(" | "))
            }
            Scope::Chosen(column) => {
                let column = self.name(column, rows.start);
                format!(
                    "LOOP while ({column} >= 0) {{\nconst int chosen = {column};\n{}",
                    self.nest.open(scope, &self.open, rows.start)
                )
            }
            _ => self.nest.open(scope, &self.open, rows.start),
        });
        if let (Scope::Count(counter, extent), Some(group)) = (scope, group_of_pairs(&self.open))
            && !inside.contains(&Instr::End)
            && let Some(statement) = self.nest.prefetch((counter, extent), inside, group)
        {
            self.text.push(statement);
        }
        self.open.push(scope);
        self.is_in_step ^= is_shared;
        self.block(inside, rows);
        self.is_in_step ^= is_shared;
        self.open.pop();
        self.text.push(self.nest.close(scope));
        self.text.push(if is_shared { "}\nsubwarp.meet();" } else { "}" });
    }

    fn definition(&mut self, instr: &Instr, reg: Reg, rows: &Range<usize>) {
        let (info, dtype) = (self.function.reg(reg), self.function.dtype);
        let ty = match info.ty {
            _ if std::mem::replace(&mut self.declared[reg.index()], true) => "",
            Ty::Real => "real ",
            Ty::Double => "wide ",
            Ty::Mask => "mask ",
        };
        for row in self.copies(reg, rows) {
            let args: Vec<String> = instr.read().into_iter().map(|arg| self.name(arg, row)).collect();
            let value = match instr {
                Instr::Const(_, value) => constant(*value, info.ty, dtype),
                Instr::Op(_, op, _) => expression(*op, &args, info.ty, dtype),
                Instr::Count(_, index) => format!("splat((scalar)({index}))"),
                Instr::Load(_, place) => self.nest.load(place, row, info.ty),
                Instr::Gather(_, place, step, _) => {
                    let (first, next) = self.nest.address(place, row);
                    let suffix = if info.ty == Ty::Double { "_d" } else { "" };
                    format!("gather{suffix}({first}, {next}, {step}, {})", args[0])
                }
                _ => args[0].clone(),
            };
            self.text.push(format!("{ty}{} = {value};", self.name(reg, row)));
        }
        let is_in = |wanted: fn(&Scope) -> bool| self.open.iter().any(wanted);
        if matches!(instr, Instr::Assign(..))
            && is_in(|scope| matches!(scope, Scope::Count(..)))
            && is_in(|scope| matches!(scope, Scope::Columns(_)))
            && !is_in(|scope| matches!(scope, Scope::Any(_)))
            && let Some(statement) = self.nest.after_sum()
        {
            self.text.push(statement);
        }
    }

    fn effect(&mut self, instr: &Instr, row: usize) {
        let (nest, guard) = (self.nest, self.nest.guard(row));
        let args = instr.read().into_iter().map(|arg| self.name(arg, row)).collect::<Vec<_>>().join(", ");
        let statement = match *instr {
            Instr::Store(ref place, value) => {
                let guard =
                    if let Space::Scratch(_) | Space::Sums(_) = place.space { String::new() } else { guard };
                guard + &nest.store(place, row, self.function.reg(value).ty, &args)
            }
            Instr::Scatter(ref place, ..) => {
                format!("{guard}scatter({}, {args});", nest.address(place, row).0)
            }
            Instr::Offer { ref heap, len, sorted, thresholds, .. } => {
                let (heap, _) = nest.address(&Place::new(Space::State, heap.clone()), row);
                let shared = thresholds.map(|first| {
                    format!("\n{guard}lower_threshold(thresholds_{row}, {first}, {len}, {args});")
                });
                format!(
                    "{guard}{}({heap}, {len}, {args});{}",
                    if sorted { "insert" } else { "offer" },
                    shared.unwrap_or_default()
                )
            }
            Instr::Flag(_, column) => nest.flag(row, column, &args),
            // The nest does a `Multiply` as it opens the group, while all of a warp's threads are still together.
            _ => return,
        };
        self.text.push(if self.is_in_step { format!("ONCE_FOR_SUBWARP({statement})") } else { statement });
    }
}
