//! Seeded random numbers, by SplitMix64. A seed gives the same ones in every release.

use std::collections::BTreeSet;
use std::sync::Arc;

pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// Above 0, and at most 1.
    pub fn uniform(&mut self) -> f64 {
        ((self.bits() >> 11) + 1) as f64 / (1u64 << 53) as f64
    }

    /// By Box and Muller's transform.
    pub fn normal(&mut self) -> f64 {
        (-2.0 * libm::log(self.uniform())).sqrt() * libm::cos(std::f64::consts::TAU * self.uniform())
    }

    pub fn permutation(&mut self, len: usize) -> Arc<[usize]> {
        let mut order: Arc<[usize]> = (0..len).collect();
        let places = Arc::get_mut(&mut order).expect("it is new");
        (1..len).for_each(|last| places.swap(last, self.below(last + 1)));
        order
    }
}

/// `count` different rows of `len`, in order, by Floyd's algorithm.
pub fn sample(len: usize, count: usize, seed: u64) -> Arc<[usize]> {
    let (mut random, mut chosen) = (Random(seed), BTreeSet::new());
    for last in len - count..len {
        if !chosen.insert(random.below(last + 1)) {
            chosen.insert(last);
        }
    }
    chosen.into_iter().collect()
}
