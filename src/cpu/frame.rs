//! The memory that one call of a body works on, laid out in the same way for both CPU engines.

/// Lanes in a group. A panel holds, for each group, each slot's lanes side by side.
pub const LANES: usize = 16;
/// The most groups in one call.
pub const MAX_GROUPS: usize = 16;
/// The most terms in a plain partial sum.
pub const TILE: usize = 64;

pub struct Frame<'a, T> {
    pub lanes: usize,
    /// The columns of a pair body, and 1 for any other.
    pub columns: usize,
    pub params: &'a [T],
    pub rows: &'a [T],
    /// One record after another.
    pub column_panel: &'a [T],
    /// Input ports, for each group and then each column; or the other state of a merge.
    pub input: &'a [T],
    /// Output ports, like the inputs; or what a pack body packs.
    pub output: &'a mut [T],
    pub state: &'a mut [T],
    pub scratch: &'a mut [T],
}

impl<T> Default for Frame<'_, T> {
    fn default() -> Self {
        Self {
            lanes: 0,
            columns: 1,
            params: &[],
            rows: &[],
            column_panel: &[],
            input: &[],
            output: &mut [],
            state: &mut [],
            scratch: &mut [],
        }
    }
}
