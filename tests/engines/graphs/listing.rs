//! `ArgWhere`.

use keopsc::ndarray::{Array2, ArrayView2, Axis as Along, concatenate, s};
use keopsc::{Args, Axis, EngineKind, PairList, Pruning, Reduce};

use super::{mask_of, table};
use crate::support::arrays::{random, squared_distances};
use crate::support::reductions::reduce;
use crate::support::{KINDS, assert_gives, engine, plan_on, settings, widened};

fn compressed(mask: ArrayView2<'_, bool>) -> [Vec<f64>; 2] {
    let (mut offsets, mut indices) = (vec![0.0], Vec::new());
    for row in mask.rows() {
        indices.extend((0..row.len()).filter(|&j| row[j]).map(|j| j as f64));
        offsets.push(indices.len() as f64);
    }
    [offsets, indices]
}

fn clustered(count: usize, seed: u64) -> Array2<f64> {
    concatenate![Along(0), random([count, 2], seed), random([count / 6, 2], seed + 1) * 0.01]
}

#[test]
fn the_pairs_within_a_radius_ascend_in_each_row() {
    let (x, y) = (clustered(240, 1), clustered(300, 3));
    let (args, near) =
        (Args::new().i("x", &x).j("y", &y), squared_distances(&x, &y).mapv(|square| square < 0.02));
    let within = reduce(Reduce::ArgWhere, "SqDist(x,y)<0.02").pruning(Pruning::Always);
    let [offsets, indices] = compressed(near.view());
    assert_gives(&within, &args, &[&offsets, &indices], 0.0);
    for kind in KINDS {
        let run = |budget| {
            let mut plan =
                plan_on(kind, &settings(kind).memory(budget).build().unwrap(), &within, &args).unwrap();
            let found = plan.run(&args)?;
            assert_eq!(widened(&found[1]).as_slice(), Some(&indices[..]), "{kind}");
            assert!(plan.report().peak_bytes() <= budget);
            keopsc::Result::Ok(())
        };
        // An engine that needs more must say how much.
        if let Err(error) = run(60 << 10) {
            let help = miette::Diagnostic::help(&error).unwrap().to_string();
            run(help.split(' ').find_map(|word| word.parse().ok()).unwrap()).unwrap();
        }
    }
    let gpu = engine(EngineKind::Cuda);
    let copies = [&x, &y].map(|points| gpu.upload(points).unwrap());
    let found = gpu.run_all(&within, &Args::new().i("x", &copies[0]).j("y", &copies[1])).unwrap();
    assert_eq!(widened(&found[1]).as_slice(), Some(&indices[..]));

    let mut kept = Array2::from_shape_fn(near.dim(), |(i, j)| near[[i, j]] && i != j);
    kept.slice_mut(s![..100, 30..]).fill(false);
    let [offsets, indices] = compressed(kept.t());
    let ranges = [[0, 100, 0, 30], [100, x.nrows(), 0, y.nrows()]];
    assert_gives(&within.over(Axis::I).excluding_self(), &args.ranges(&ranges), &[&offsets, &indices], 0.0);
}

#[test]
fn any_value_but_0_is_true_and_a_list_is_filtered() {
    let table = table([20, 30], 1);
    let (values, list) = (mask_of(&table) * random([20, 30], 2), PairList::padded(table.view()).unwrap());
    for over in [Axis::I, Axis::J] {
        let oriented = |mask: Array2<bool>| compressed(if over == Axis::J { mask.view() } else { mask.t() });
        let [offsets, indices] = oriented(values.mapv(|value| value != 0.0));
        assert_gives(
            &reduce(Reduce::ArgWhere, "v").over(over),
            &Args::new().ij("v", &values),
            &[&offsets, &indices],
            0.0,
        );
        let [offsets, indices] =
            oriented(Array2::from_shape_fn((20, 30), |(i, j)| values[[i, j]] != 0.0 && i < j));
        let args = Args::new().j("y", &[0.0; 30]).pairs(&list);
        assert_gives(&reduce(Reduce::ArgWhere, "I()<J()").over(over), &args, &[&offsets, &indices], 0.0);
    }
}

#[test]
fn what_needs_its_shapes_is_refused() {
    let (args, all) = (Args::new().i("x", &[0.0; 2]).j("y", &[0.0; 2]), reduce(Reduce::ArgWhere, "x==y"));
    assert!(
        all.output_shapes(&args).is_err() && all.run(&args).is_err() && all.gradient(["x"], "e").is_err()
    );
    assert!(
        engine(EngineKind::Interpreter)
            .plan(&all, &args)
            .unwrap()
            .run_into(&args, &mut [0.0; 2][..])
            .is_err()
    );
    assert!(all.clone().and(all).is_err());
    let error = reduce(Reduce::ArgWhere, "Concat(x,y)<1").run_all(&args).unwrap_err();
    assert!(error.to_string().contains("takes one condition"));
}
