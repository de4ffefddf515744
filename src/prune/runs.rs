//! Turns the tiles that a row tile might need into a short list of runs of tiles.

/// A tile that is not ruled out by itself.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub tile: u32,
    /// Tiles with a lower one are likelier to hold the least terms.
    pub distance: f32,
    /// The share of the allowed error that skipping it would take.
    pub cost: f64,
}

/// The first tile, and the one past the last.
pub type Run = [u32; 2];

/// The most tiles that are moved to the front.
pub const MOST_NEAR: usize = 32;

/// Drops the cheapest candidates, for as much as is `left` of the allowed error.
pub fn spend(candidates: &mut Vec<Candidate>, mut left: f64) {
    const BUCKETS: usize = 64;
    // Bucket k has the error costs from 2^-k up to twice that.
    let bucket = |cost: f64| 1023usize.saturating_sub((cost.to_bits() >> 52) as usize).min(BUCKETS - 1);
    let mut totals = [0.0; BUCKETS];
    candidates.iter().for_each(|candidate| totals[bucket(candidate.cost)] += candidate.cost);
    let is_dear = |&number: &usize| {
        left -= totals[number];
        left < 0.0
    };
    let dearest_kept = (1..BUCKETS).rev().find(is_dear).unwrap_or(0);
    candidates.retain(|candidate| bucket(candidate.cost) <= dearest_kept);
}

/// At most how many runs [`cover`] needs.
pub fn count(candidates: &[Candidate], near: usize) -> usize {
    let starts = candidates.chunk_by(|a, b| a.tile + 1 == b.tile).count();
    (starts + 2 * near).min(candidates.len())
}

/// Writes runs that cover the candidates, and returns how many. The `near` nearest tiles come first, since a top-k
/// that starts well changes seldom. Where the runs do not fit, the shortest gaps between them are visited too.
pub fn cover(candidates: &mut [Candidate], near: usize, runs: &mut [Run]) -> usize {
    let near = near.min(candidates.len());
    if near > 0 && near < runs.len() {
        let mut nearest = [(0.0, 0); MOST_NEAR];
        let (nearest, mut len) = (&mut nearest[..near], 0);
        for (number, candidate) in candidates.iter().enumerate() {
            if len < near || candidate.distance < nearest[near - 1].0 {
                len = near.min(len + 1);
                let mut place = len - 1;
                while place > 0 && candidate.distance < nearest[place - 1].0 {
                    nearest[place] = nearest[place - 1];
                    place -= 1;
                }
                nearest[place] = (candidate.distance, number);
            }
        }
        for (run, &(_, number)) in runs.iter_mut().zip(&*nearest) {
            *run = [candidates[number].tile, candidates[number].tile + 1];
            candidates[number].cost = 0.0;
        }
        let others = candidates.iter().filter(|candidate| candidate.cost != 0.0);
        if let Some(count) = join(others, 0, &mut runs[near..]) {
            return near + count;
        }
    }
    let gaps = [0].into_iter().chain((0..=u32::BITS).map(|power| 1 << power));
    gaps.into_iter().find_map(|gap| join(candidates.iter(), gap, runs)).expect("one run covers all")
}

/// The parts of some runs that others do not cover. Both lists ascend.
pub fn outside<'a>(runs: &'a [Run], others: &'a [Run]) -> impl Iterator<Item = Run> + 'a {
    runs.iter().flat_map(|&[start, end]| {
        let crossing = others[others.partition_point(|other| other[1] <= start)..]
            .iter()
            .take_while(move |other| other[0] < end);
        let mut next = start;
        let gaps = crossing
            .copied()
            .chain([[end; 2]])
            .map(move |[first, last]| [std::mem::replace(&mut next, last), first]);
        gaps.filter(|gap| gap[0] < gap[1])
    })
}

/// Joins ascending tiles across gaps up to `gap`, if the runs then fit.
fn join<'a>(candidates: impl Iterator<Item = &'a Candidate>, gap: u64, runs: &mut [Run]) -> Option<usize> {
    let mut count = 0;
    for &Candidate { tile, .. } in candidates {
        if count == 0 || u64::from(tile - runs[count - 1][1]) > gap {
            runs.get_mut(count)?[0] = tile;
            count += 1;
        }
        runs[count - 1][1] = tile + 1;
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidates(tiles: &[(u32, f64)]) -> Vec<Candidate> {
        tiles
            .iter()
            .map(|&(tile, cost)| Candidate { tile, distance: (tile as f32 - 5.0).abs(), cost })
            .collect()
    }

    #[test]
    fn the_cheapest_tiles_go_while_the_error_allows() {
        let mut all = candidates(&[(0, 0.3), (1, 0.01), (2, f64::INFINITY), (3, 0.2), (4, 0.02)]);
        spend(&mut all, 0.5);
        assert_eq!(all.iter().map(|candidate| candidate.tile).collect::<Vec<_>>(), [0, 2]);
    }

    #[test]
    fn runs_start_near_and_coarsen_to_fit() {
        let covered = |capacity: usize| {
            let mut runs = vec![[0; 2]; capacity];
            let count = cover(&mut candidates(&[0, 1, 4, 5, 6, 20].map(|tile| (tile, 1.0))), 1, &mut runs);
            runs[..count].to_vec()
        };
        assert_eq!(covered(8), [[5, 6], [0, 2], [4, 5], [6, 7], [20, 21]]);
        assert_eq!(covered(2), [[0, 7], [20, 21]]);
        assert_eq!(covered(1), [[0, 21]]);
    }
}
