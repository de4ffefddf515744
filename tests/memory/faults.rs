//! A failure at any driver call gives an error or the right answer, and leaks nothing.

use keopsc::{Device, EngineBuilder};

use crate::books::{device_resources, holds_nothing, is_full, take_turn};
use crate::driver::{counter, fail_at};
use crate::jobs::{Devices, Job, LOG_SUM_GRADIENT, SUM, on};

const OUT_OF_MEMORY: u32 = 2;
const ILLEGAL_ADDRESS: u32 = 700;
const UNKNOWN: u32 = 999;

/// The life of an engine, from opening its devices to its last release. Says whether the first run succeeded.
fn live_through(job: &Job, settings: &EngineBuilder, (call, code): (u64, u32)) -> bool {
    fail_at(call, code);
    let outcome = settings.clone().build().map(|engine| {
        let outcome = job.run(&engine);
        outcome.iter().for_each(|outputs| job.check(outputs, (call, code)));
        if outcome.is_err() && code != ILLEGAL_ADDRESS {
            job.check(&job.run(&engine).unwrap(), ("the run after", call, code));
        }
        outcome.is_ok()
    });
    fail_at(0, 0);
    assert!(holds_nothing(), "error {code} at call {call} left {:?}", device_resources());
    outcome.unwrap_or(false)
}

#[test]
fn each_driver_call_fails_in_turn() {
    let _turn = take_turn();
    let Some(_devices) = Devices::large() else { return };
    let streamed = Job::new(SUM, &[], [70, 5], 1);
    let tight = on(Device::Cuda(0)).memory(streamed.least_budget(&on(Device::Cuda(0))));
    let cases = [
        (streamed, tight, 1),
        (Job::new(SUM, &[], [1, 9], 2), on(Device::Gpus(vec![0, 1])), 1),
        (Job::new(LOG_SUM_GRADIENT, &[], [3, 4], 3), on(Device::Cuda(1)), 4),
    ];
    for (job, settings, step) in cases {
        let before = counter("calls").unwrap();
        assert!(live_through(&job, &settings, (0, UNKNOWN)));
        let calls = counter("calls").unwrap() - before;
        let codes = [UNKNOWN, OUT_OF_MEMORY, ILLEGAL_ADDRESS];
        // A short run gives each call one of the codes, by turns.
        let is_tried = |call: u64, turn: u64| is_full() || call.is_multiple_of(step) && call % 3 == turn;
        let faults = (1..=calls).flat_map(|call| {
            (0..).zip(codes).filter(move |&(turn, _)| is_tried(call, turn)).map(move |(_, code)| (call, code))
        });
        let outcomes: Vec<bool> = faults.map(|fault| live_through(&job, &settings, fault)).collect();
        assert!(outcomes.contains(&true) && outcomes.contains(&false), "{}", job.describe());
    }
}
