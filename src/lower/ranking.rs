//! The K least terms of one component, and their indices, in a lane's state.
//!
//! The worst entry comes first, so that a step compares each term with that one alone. A CPU keeps a short list
//! sorted, and shifts it in all lanes at once. Any other is a heap, which each lane sifts by itself.

use super::values::{Value, sweep};
use crate::body::{Builder, Dialect, Index, Instr, Op, Place, Reg, Scope, Space};
use crate::float::Ty;

const LONGEST_SORTED: usize = 16;
/// The index of a value that is still the empty one.
const NO_INDEX: f64 = -1.0;

#[derive(Clone, Copy)]
pub struct Entry {
    pub value: Reg,
    pub index: Reg,
}

pub struct Ranking<'a> {
    pub builder: &'a Builder,
    /// The slot of the first entry. An entry is a value, and then the words of its index.
    pub first: Index,
    pub len: usize,
}

impl Ranking<'_> {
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

    /// Takes in a term that comes after all those so far, and so loses every tie. `enters` says where it
    /// beats the worst.
    pub fn push(&self, enters: Reg, new: Entry) {
        let b = self.builder;
        self.insert(enters, new, |entry| {
            b.less(new.value, b.load(self.place(Space::State, entry, 0), Ty::Real))
        });
    }

    pub fn merge(&self) {
        let b = self.builder;
        sweep(b, self.len, self.len == 1, |entry| {
            let new = self.load(Space::Other, entry);
            let beats = |entry: &Index| {
                let old = self.load(Space::State, entry);
                let is_earlier = b.less(b.narrow(b.sub(new.index, old.index)), b.real(0.0));
                b.or(b.less(new.value, old.value), b.and(b.equal(new.value, old.value), is_earlier))
            };
            let enters = beats(&0.into());
            b.scope(Scope::Any(enters), || self.insert(enters, new, beats));
        });
    }

    fn insert(&self, enters: Reg, new: Entry, beats: impl Fn(&Index) -> Reg) {
        let b = self.builder;
        if !self.is_sorted() {
            return b.push(Instr::Offer {
                heap: self.first.clone(),
                len: self.len,
                mask: enters,
                value: new.value,
                index: new.index,
            });
        }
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
            let rank = &taken * -(step as isize) + (self.len - 1) * step + start.clone();
            let worst = self.load(Space::State, &if self.is_sorted() { taken } else { 0.into() });
            b.store(values.place(&rank), worst.value);
            b.store(indices.place(&rank), worst.index);
            if !self.is_sorted() {
                // An entry below all others pushes the root out, and brings up the next.
                let (value, index) = (b.real(f64::NEG_INFINITY), b.constant(2.0 * NO_INDEX, Ty::Double));
                b.push(Instr::Offer {
                    heap: self.first.clone(),
                    len: self.len,
                    mask: b.equal(value, value),
                    value,
                    index,
                });
            }
        });
    }
}
