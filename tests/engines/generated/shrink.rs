//! Simpler forms of a failing case. Each has the same arrays, and outputs of the same shapes.

use keopsc::SumScheme;

use super::check::Case;
use super::reference::{Expr, Job, call};

pub fn smaller_cases(case: &Case) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut offer = |change: &dyn Fn(&mut Case)| {
        cases.push(case.clone());
        change(cases.last_mut().unwrap());
    };
    let job = &case.job;
    if job.ranges.is_some() || job.blocks.is_some() {
        offer(&|case| (case.job.ranges, case.job.blocks) = (None, None));
    }
    if case.squeeze > 1 || job.scheme != SumScheme::Block {
        offer(&|case| (case.squeeze, case.job.scheme) = (1, SumScheme::Block));
    }
    for (number, clause) in job.clauses.iter().enumerate() {
        for formula in smaller_formulas(&clause.formula, job) {
            offer(&|case| case.job.clauses[number].formula = formula.clone());
        }
        for weight in clause.weight.iter().flat_map(|weight| smaller_formulas(weight, job)) {
            offer(&|case| case.job.clauses[number].weight = Some(weight.clone()));
        }
    }
    if let Some(step) = case.steps.last().filter(|step| step.by.len() > 1) {
        for place in 0..step.by.len() {
            offer(&|case| {
                let step = case.steps.last_mut().unwrap();
                step.by.remove(place);
                if !step.is_gradient {
                    case.arrays.remove(&step.seeds.remove(place));
                }
            });
        }
    }
    cases
}

fn smaller_formulas(formula: &Expr, job: &Job) -> Vec<Expr> {
    let (name, operands) = match formula {
        Expr::Named(_, value) => return vec![Expr::clone(value)],
        Expr::Call(name, operands) if *name != "Zero" => (*name, operands),
        _ => return Vec::new(),
    };
    let dim = job.measure(formula).0;
    let variables = job.variables.iter().filter(|variable| variable.dim == dim).cloned().map(Expr::Variable);
    let parts = operands.iter().filter(|part| !matches!(part, Expr::List(_)) && job.measure(part).0 == dim);
    let inner = operands.iter().enumerate().flat_map(|(place, operand)| {
        smaller_formulas(operand, job).into_iter().map(move |smaller| {
            let mut operands = operands.clone();
            operands[place] = smaller;
            call(name, operands)
        })
    });
    [call("Zero", [dim.into()])].into_iter().chain(variables).chain(parts.cloned()).chain(inner).collect()
}
