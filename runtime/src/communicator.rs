//! An MPI communicator that any thread may hold.

use std::io;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use mpi;
use mpi::Threading;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

/// A duplicate of a communicator, so that its traffic never meets the owner's.
pub struct Duplicate {
    communicator: Mutex<ManuallyDrop<SimpleCommunicator>>,
    rank: usize,
    size: usize,
}

// SAFETY: the handle is used under the lock, and only in a thread from which MPI allows calls.
unsafe impl Send for Duplicate {}
// SAFETY: as above.
unsafe impl Sync for Duplicate {}

impl Duplicate {
    /// Every rank of `communicator` must call this.
    pub fn of(communicator: &impl Communicator) -> Self {
        let copy = communicator.duplicate();
        let (rank, size) = (copy.rank() as usize, copy.size() as usize);
        Self { communicator: Mutex::new(ManuallyDrop::new(copy)), rank, size }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Fills `all` with every rank's `own`, in order of rank.
    pub fn all_gather(&self, own: &[u8], all: &mut [u8]) -> io::Result<()> {
        if own.len().checked_mul(self.size) != Some(all.len()) {
            return Err(io::Error::other("the buffer does not hold one part for each rank"));
        }
        let communicator = crate::lock(&self.communicator);
        let _turn = take_turn()?;
        // MPI counts in 32 bits.
        let most = i32::MAX as usize / self.size;
        if own.len() <= most {
            communicator.all_gather_into(own, all);
            return Ok(());
        }
        for (rank, part) in all.chunks_mut(own.len()).enumerate() {
            if rank == self.rank {
                part.copy_from_slice(own);
            }
            let root = communicator.process_at_rank(rank as i32);
            part.chunks_mut(most).for_each(|piece| mpi::traits::Root::broadcast_into(&root, piece));
        }
        Ok(())
    }
}

impl Drop for Duplicate {
    fn drop(&mut self) {
        if let Ok(_turn) = take_turn() {
            let communicator = self.communicator.get_mut().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(communicator) }
        }
    }
}

/// MPI aborts the job for any of these mistakes, or worse.
fn take_turn() -> io::Result<Option<MutexGuard<'static, ()>>> {
    static TURN: Mutex<()> = Mutex::new(());
    if mpi::environment::is_finalized() {
        return Err(io::Error::other("MPI has been finalised"));
    }
    let mut is_main = 0;
    // SAFETY: MPI is running, any thread may ask this, and the pointer is to a local.
    unsafe { mpi::ffi::MPI_Is_thread_main(&mut is_main) };
    let support = mpi::environment::threading_support();
    if is_main == 0 && support < Threading::Serialized {
        return Err(io::Error::other(
            "only the thread that started MPI may call it, unless it asked for `Serialized`",
        ));
    }
    // To wait could deadlock, since another rank's threads may come in the other order.
    let busy =
        |_| io::Error::other("two threads may not call MPI at once, unless it was started with `Multiple`");
    (support < Threading::Multiple).then(|| TURN.try_lock().map_err(busy)).transpose()
}
