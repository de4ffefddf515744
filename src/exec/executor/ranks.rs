//! The processes that share a job, and how they agree that it goes on.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use miette::Diagnostic;

use super::devices;
use crate::base::{Error, ErrorKind, Result, Scalar, bad_input};

/// What a failed rank may tell the others, in bytes.
const MESSAGE: usize = 1024;
const KINDS: [ErrorKind; 4] =
    [ErrorKind::Input, ErrorKind::Unavailable, ErrorKind::Failed, ErrorKind::Cancelled];
/// The values that one rank adds to a sum at a time.
const SUMMED: usize = 1 << 13;

/// A group of processes that share each job, as an MPI communicator does. See
/// [`EngineBuilder::ranks`](crate::EngineBuilder::ranks).
pub trait Ranks: Send + Sync {
    /// This process's number, below [`Self::size`].
    fn rank(&self) -> usize;

    /// The number of processes.
    fn size(&self) -> usize;

    /// Fills `all` with every rank's `own`, in order of rank. All ranks give slices of the same length.
    fn all_gather(&self, own: &[u8], all: &mut [u8]) -> std::io::Result<()>;
}

/// This process among its ranks. By default it is alone.
#[derive(Clone, Default)]
pub struct Communicator(Option<Arc<dyn Ranks>>);

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.size())
    }
}

impl Communicator {
    pub fn new(ranks: Arc<dyn Ranks>) -> Self {
        Self(Some(ranks))
    }

    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |ranks| ranks.rank())
    }

    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, |ranks| ranks.size())
    }

    /// This rank's part of `0..len`.
    pub fn shard(&self, len: usize) -> Range<usize> {
        devices::part(len, &devices::fractions(self, &[None], 0))
    }

    /// Call it only after [`Self::agree`], with nothing between that can fail.
    pub fn all_gather(&self, own: &[u8], all: &mut [u8]) -> Result<()> {
        let Some(ranks) = &self.0 else {
            all.copy_from_slice(own);
            return Ok(());
        };
        ranks.all_gather(own, all).map_err(|error| {
            Error::new(ErrorKind::Failed, format!("cannot reach the other ranks: {error}")).known_to_all()
        })
    }

    /// Fails on every rank if it has failed on any, with that rank's message.
    ///
    /// A rank that fails skips to the `agree` that ends its call. That meets the next one of the others, whichever it
    /// is, so nobody waits for a rank that has left.
    pub fn agree<R>(&self, result: Result<R>) -> Result<R> {
        self.agree_on(0, result)
    }

    /// Also fails if the ranks' `job`s differ.
    pub fn agree_on<R>(&self, job: u64, result: Result<R>) -> Result<R> {
        if self.size() == 1 || result.as_ref().is_err_and(Error::is_known_to_all) {
            return result;
        }
        let kind = |error: &Error| KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
        let own = [result.as_ref().err().map_or(0, |error| 1 + kind(error) as u64), job];
        let mut all = smallvec::SmallVec::<[[u64; 2]; 16]>::from_elem([0; 2], self.size());
        self.all_gather(bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut all))?;
        if let Some(failed) = all.iter().position(|&[status, _]| status != 0) {
            let kind = KINDS.get(all[failed][0] as usize - 1).copied().unwrap_or(ErrorKind::Failed);
            return Err(self.failure_of(failed, kind, result.err())?.known_to_all());
        }
        match all.iter().position(|&[_, other]| other != all[0][1]) {
            None => result,
            Some(rank) => Err(bad_input!("ranks 0 and {rank} were given different jobs")
                .advise("all ranks need the same formula, shapes, budget, and kind and number of devices")
                .known_to_all()),
        }
    }

    /// A rank that failed too keeps its own error, which may point into the formula.
    fn failure_of(&self, rank: usize, kind: ErrorKind, own: Option<Error>) -> Result<Error> {
        let text = own.as_ref().map_or(String::new(), |error| {
            format!("{error}\0{}", error.help().map_or(String::new(), |help| help.to_string()))
        });
        let (mut sent, mut all) = ([0; MESSAGE], vec![0; MESSAGE * self.size()]);
        let len = text.floor_char_boundary(MESSAGE);
        sent[..len].copy_from_slice(&text.as_bytes()[..len]);
        self.all_gather(&sent, &mut all)?;
        let text = String::from_utf8_lossy(&all[rank * MESSAGE..][..MESSAGE]);
        let mut parts = text.split('\0').map(str::to_owned);
        let message = format!("rank {rank}: {}", parts.next().unwrap_or_default());
        Ok(own.unwrap_or_else(|| {
            Error::new(kind, message).with_help(parts.next().filter(|help| !help.is_empty()))
        }))
    }

    /// Whether this holds on every rank.
    pub fn all(&self, holds: bool) -> Result<bool> {
        let mut objections = [f64::from(u8::from(!holds))];
        self.sum(&mut objections).map(|()| objections[0] == 0.0)
    }

    /// Replaces the values with those of rank 0. Ranks on different CPUs round differently, and must still choose alike.
    pub fn broadcast<T: Scalar>(&self, values: &mut [T]) -> Result<()> {
        if self.rank() > 0 {
            values.fill(T::default());
        }
        self.sum(values)
    }

    /// Replaces each value with its sum over the ranks, which has the same bits on all of them.
    pub fn sum<T: Scalar>(&self, values: &mut [T]) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let mut all = vec![T::default(); values.len().min(SUMMED) * self.size()];
        self.agree_on(values.len() as u64, Ok(()))?;
        for own in values.chunks_mut(SUMMED) {
            let (len, all) = (own.len(), &mut all[..own.len() * self.size()]);
            self.all_gather(bytemuck::cast_slice(own), bytemuck::cast_slice_mut(all))?;
            for (place, value) in own.iter_mut().enumerate() {
                *value = T::from_double(all[place..].iter().step_by(len).map(|term| term.to_double()).sum());
            }
        }
        Ok(())
    }
}
