//! The K least terms of one component, and their indices, in a lane's state.
//!
//! The worst entry comes first, so that a step compares each term with that one alone. A CPU keeps a short list
//! sorted, and shifts it in all lanes at once. Any other is a heap, which each lane sifts by itself.

use super::values::{Value, sweep};
use crate::base::Ty;
use crate::compiler::ir::{Builder, Dialect, Index, Instr, Op, Place, Reg, Scope, Space};

/// It is the same on every CPU, since ranks merge each other's states.
const LONGEST_SORTED: usize = 64;
/// The index of a value that is still the empty one.
const NO_INDEX: f64 = -1.0;

#[derive(Clone, Copy)]
struct Entry {
    value: Reg,
    index: Reg,
}

/// For each lane, the value and the index's words of a term that is yet to be inserted, or an infinity.
///
/// An insertion into sorted lists costs as much for one lane as for all, so a term waits until its lane has another.
#[derive(Clone, Copy)]
pub struct Waiting([Reg; 3]);

pub struct TopK<'a> {
    pub builder: &'a Builder,
    /// The slot of the first entry. An entry is a value, and then the words of its index.
    pub first: Index,
    pub len: usize,
    /// As in [`Instr::Offer`].
    pub thresholds: Option<usize>,
}

impl TopK<'_> {
    fn entry_slots(&self) -> usize {
        1 + Ty::Double.slots(self.builder.dtype())
    }

    fn place(&self, space: Space, entry: &Index, slot: usize) -> Place {
        Place::new(space, self.first.clone() + entry * self.entry_slots() as isize + slot)
    }

    fn load(&self, space: Space, entry: &Index) -> Entry {
        let b = self.builder;
        Entry {
            value: b.load(self.place(space, entry, 0), Ty::Real),
            index: b.load(self.place(space, entry, 1), Ty::Double),
        }
    }

    fn is_sorted(&self) -> bool {
        self.len <= LONGEST_SORTED && self.builder.dialect() == Dialect::Cpu
    }

    pub fn start(&self) {
        let b = self.builder;
        sweep(b, self.len, self.len == 1, |entry| {
            b.store(self.place(Space::State, entry, 0), b.real(f64::INFINITY));
            b.store(self.place(Space::State, entry, 1), b.constant(NO_INDEX, Ty::Double));
        });
    }

    /// Where a term comes before an entry. A tie goes to the lower index, in whatever order the terms arrive.
    fn beats(&self, new: Entry, entry: &Index) -> Reg {
        let (b, old) = (self.builder, self.load(Space::State, entry));
        let is_earlier = b.less(b.narrow(b.sub(new.index, old.index)), b.real(0.0));
        b.or(b.less(new.value, old.value), b.and(b.equal(new.value, old.value), is_earlier))
    }

    /// Takes in a term whose index is in memory. `may_enter` is set at least where it beats the worst.
    pub fn push(&self, may_enter: Reg, value: Reg, index: Place) {
        self.offer_words(may_enter, value, self.words(index));
    }

    fn words(&self, index: Place) -> [Reg; 2] {
        let word = |word| self.builder.load(Place { index: index.index.clone() + word, ..index }, Ty::Real);
        [0, self.entry_slots() - 2].map(word)
    }

    /// In a very short list, a term that waits would leave the worst too far out of date.
    pub fn waiting(&self) -> Option<Waiting> {
        let empty = || self.builder.variable(self.builder.real(f64::INFINITY));
        (self.is_sorted() && self.len > 2).then(|| Waiting([empty(), empty(), empty()]))
    }

    fn is_waiting(&self, Waiting([value, ..]): Waiting) -> Reg {
        self.builder.less(value, self.builder.real(f64::INFINITY))
    }

    /// As [`Self::push`]. `changed` is written after each insertion.
    pub fn push_later(
        &self,
        waiting: Waiting,
        may_enter: Reg,
        value: Reg,
        index: Place,
        changed: impl FnOnce(),
    ) {
        let (b, [low, high]) = (self.builder, self.words(index));
        b.scope(Scope::Any(b.and(may_enter, self.is_waiting(waiting))), || {
            self.flush(waiting);
            changed();
        });
        for (held, new) in waiting.0.into_iter().zip([value, low, high]) {
            b.assign(held, b.select(may_enter, new, held));
        }
    }

    pub fn flush(&self, waiting @ Waiting([value, low, high]): Waiting) {
        self.offer_words(self.is_waiting(waiting), value, [low, high]);
        self.builder.assign(value, self.builder.real(f64::INFINITY));
    }

    pub fn merge(&self) {
        let b = self.builder;
        sweep(b, self.len, self.len == 1, |entry| {
            let new = self.load(Space::Other, entry);
            let enters = self.beats(new, &0.into());
            b.scope(Scope::Any(enters), || {
                if self.is_sorted() { self.shift(new) } else { self.offer(enters, new) }
            });
        });
    }

    /// Inserts into the sorted lists of all the lanes at once, which pays in a merge, where most have a new entry.
    fn shift(&self, new: Entry) {
        let (b, beats) = (self.builder, |entry: &Index| self.beats(new, entry));
        // Moving an index as its words is cheaper than as a double.
        let words = (0..self.entry_slots() - 1).map(|word| b.op(Op::Word(word), &[new.index]));
        let new: Vec<Reg> = [new.value].into_iter().chain(words).collect();
        let replace = |entry: &Index, next: Option<&Index>| {
            let (here, further) = (beats(entry), next.map(|next| (next, beats(next))));
            for (slot, &word) in new.iter().enumerate() {
                let old = |entry| b.load(self.place(Space::State, entry, slot), Ty::Real);
                let kept = b.select(here, word, old(entry));
                b.store(
                    self.place(Space::State, entry, slot),
                    further.map_or(kept, |(next, moves)| b.select(moves, old(next), kept)),
                );
            }
        };
        b.repeat(self.len - 1, |entry| replace(&entry, Some(&(entry.clone() + 1))));
        replace(&(self.len - 1).into(), None);
    }

    /// Writes the values and the indices in ascending order, `step` apart from `start` on. This uses the state up.
    pub fn finish(&self, [values, indices]: &[Value; 2], start: &Index, step: usize) {
        let b = self.builder;
        b.repeat(self.len, |taken| {
            let rank = self.descending(&taken, start, step);
            let worst = self.load(Space::State, &if self.is_sorted() { taken } else { 0.into() });
            b.store(values.place(&rank), worst.value);
            b.store(indices.place(&rank), worst.index);
            if !self.is_sorted() {
                self.pop();
            }
        });
    }

    /// Makes [`Part::Keys`](crate::compiler::graph::Part::Keys) from the finished indices, with the state as a heap.
    pub fn sort_keys(&self, indices: &Value, keys: &Value, start: &Index, step: usize) {
        let b = self.builder;
        self.start();
        b.repeat(self.len, |rank| {
            let index = b.load(indices.place(&(&rank * step as isize + start.clone())), Ty::Double);
            let key = b.add(b.mul(index, b.constant(self.len as f64, Ty::Double)), b.widen(b.count(&rank)));
            self.offer(self.everywhere(), Entry { value: b.real(0.0), index: key });
        });
        b.repeat(self.len, |taken| {
            b.store(
                keys.place(&self.descending(&taken, start, step)),
                self.load(Space::State, &0.into()).index,
            );
            self.pop();
        });
    }

    fn descending(&self, taken: &Index, start: &Index, step: usize) -> Index {
        taken * -(step as isize) + (self.len - 1) * step + start.clone()
    }

    fn everywhere(&self) -> Reg {
        self.builder.equal(self.builder.real(0.0), self.builder.real(0.0))
    }

    fn offer(&self, mask: Reg, Entry { value, index }: Entry) {
        self.offer_words(mask, value, [0, 1].map(|word| self.builder.op(Op::Word(word), &[index])));
    }

    fn offer_words(&self, mask: Reg, value: Reg, index: [Reg; 2]) {
        let (heap, len, sorted) = (self.first.clone(), self.len, self.is_sorted());
        self.builder.push(Instr::Offer {
            heap,
            len,
            sorted,
            thresholds: self.thresholds,
            mask,
            value,
            index,
        });
    }

    /// An entry below all others pushes the root of the heap out, and brings up the next.
    fn pop(&self) {
        let b = self.builder;
        let lowest =
            Entry { value: b.real(f64::NEG_INFINITY), index: b.constant(2.0 * NO_INDEX, Ty::Double) };
        self.offer(self.everywhere(), lowest);
    }
}
