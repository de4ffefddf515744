//! The caller's arrays, of any strides, as memory that many threads read and write at once.

use std::any::TypeId;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

use bytemuck::Pod;
use ndarray::{ArrayView, ArrayViewMut, Dimension};

/// The offsets of an array's lowest and highest elements. Empty if the array is.
#[derive(Clone, Copy, Debug)]
struct Span(isize, isize);

impl Span {
    fn of(shape: &[usize], strides: &[isize]) -> Self {
        if shape.contains(&0) {
            return Self(0, -1);
        }
        let reaches = shape.iter().zip(strides).map(|(&len, &stride)| (len as isize - 1) * stride);
        reaches.fold(Self(0, 0), |Self(low, high), reach| Self(low + reach.min(0), high + reach.max(0)))
    }

    #[inline(always)]
    fn check(self, offset: isize, stride: isize, len: usize) {
        let last =
            isize::try_from(len).ok().and_then(|len| (len - 1).checked_mul(stride)?.checked_add(offset));
        let inside = |offset| (self.0..=self.1).contains(&offset);
        assert!(len == 0 || inside(offset) && last.is_some_and(inside), "an access is outside its array");
    }
}

/// The elements of an array, addressed by their offset from its first one. They have 2, 4 or 8 bytes.
///
/// Every access is checked to lie between the array's lowest and highest element. Callers must form offsets from
/// the array's own strides, since the gaps of a strided view may belong to someone else.
#[derive(Clone, Copy, Debug)]
pub struct Strided<'a, T> {
    first: *mut T,
    span: Span,
    writable: bool,
    borrow: PhantomData<&'a [T]>,
}

// SAFETY: the memory is borrowed for 'a, and every access is atomic if it can be written.
unsafe impl<T: Pod> Send for Strided<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Pod> Sync for Strided<'_, T> {}

impl<'a, T: Pod> Strided<'a, T> {
    pub fn of<D: Dimension>(view: &ArrayView<'a, T, D>) -> Self {
        Self::new(view.as_ptr().cast_mut(), view.shape(), view.strides(), false)
    }

    pub fn of_mut<D: Dimension>(mut view: ArrayViewMut<'a, T, D>) -> Self {
        Self::new(view.as_mut_ptr(), view.shape(), view.strides(), true)
    }

    fn new(first: *mut T, shape: &[usize], strides: &[isize], writable: bool) -> Self {
        const { assert!(matches!(size_of::<T>(), 2 | 4 | 8) && align_of::<T>() == size_of::<T>()) };
        Self { first, span: Span::of(shape, strides), writable, borrow: PhantomData }
    }

    /// The `len` elements that are `stride` apart from `offset` on.
    #[inline(always)]
    pub fn read(self, offset: isize, stride: isize, len: usize) -> impl ExactSizeIterator<Item = T> + 'a {
        self.span.check(offset, stride, len);
        (0..len).map(move |k| {
            // SAFETY: both ends of the line are inside the borrowed array, so this element is too. It is aligned
            // to its size, and relaxed loads of up to 8 bytes are allowed even on read-only memory.
            unsafe {
                let element = self.first.offset(offset + k as isize * stride);
                match size_of::<T>() {
                    2 => bytemuck::cast((*element.cast::<AtomicU16>()).load(Relaxed)),
                    4 => bytemuck::cast((*element.cast::<AtomicU32>()).load(Relaxed)),
                    _ => bytemuck::cast((*element.cast::<AtomicU64>()).load(Relaxed)),
                }
            }
        })
    }

    /// The `len` adjacent elements from `offset` on, unless other threads may write to the array.
    #[inline(always)]
    pub fn slice(self, offset: isize, len: usize) -> Option<&'a [T]> {
        self.span.check(offset, 1, len);
        // SAFETY: both ends are inside the array, which is borrowed for 'a with nobody to write to it.
        (!self.writable && len > 0)
            .then(|| unsafe { std::slice::from_raw_parts(self.first.offset(offset), len) })
    }

    /// Sets element k of such a line to `value(k)`.
    #[inline(always)]
    pub fn write(self, offset: isize, stride: isize, len: usize, mut value: impl FnMut(usize) -> T) {
        assert!(self.writable, "the array is read-only");
        self.span.check(offset, stride, len);
        for k in 0..len {
            let value = value(k);
            // SAFETY: as in `read`; and the array is borrowed mutably, so only atomic accesses reach it.
            unsafe {
                let element = self.first.offset(offset + k as isize * stride);
                match size_of::<T>() {
                    2 => AtomicU16::from_ptr(element.cast()).store(bytemuck::cast(value), Relaxed),
                    4 => AtomicU32::from_ptr(element.cast()).store(bytemuck::cast(value), Relaxed),
                    _ => AtomicU64::from_ptr(element.cast()).store(bytemuck::cast(value), Relaxed),
                }
            }
        }
    }
}

/// A read-only [`Strided`] of any type of element, which is named again at each read.
#[derive(Clone, Copy, Debug)]
pub struct Untyped<'a> {
    first: *const (),
    span: Span,
    element: TypeId,
    borrow: PhantomData<&'a ()>,
}

// SAFETY: it is a shared borrow of elements that are `Sync`.
unsafe impl Send for Untyped<'_> {}
// SAFETY: as above.
unsafe impl Sync for Untyped<'_> {}

impl<'a> Untyped<'a> {
    pub fn of<E: Copy + Sync + 'static, D: Dimension>(view: &ArrayView<'a, E, D>) -> Self {
        let span = Span::of(view.shape(), view.strides());
        Self { first: view.as_ptr().cast(), span, element: TypeId::of::<E>(), borrow: PhantomData }
    }

    /// An array that nobody writes.
    pub fn of_strided<E: Pod + Sync>(array: Strided<'a, E>) -> Self {
        assert!(!array.writable, "the array may be written");
        let (first, element) = (array.first.cast_const().cast(), TypeId::of::<E>());
        Self { first, span: array.span, element, borrow: PhantomData }
    }

    /// As [`Strided::read`].
    #[inline(always)]
    pub fn read<E: Copy + 'static>(
        self,
        offset: isize,
        stride: isize,
        len: usize,
    ) -> impl Iterator<Item = E> + 'a {
        assert!(self.element == TypeId::of::<E>(), "the array has another type");
        self.span.check(offset, stride, len);
        // SAFETY: the array has this type, and both ends of the line are inside it. It is borrowed, so nobody writes.
        (0..len).map(move |k| unsafe { self.first.cast::<E>().offset(offset + k as isize * stride).read() })
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{array, s};

    use super::*;

    #[test]
    fn follows_negative_strides() {
        let mut array = array![[1.0f32, 2.0], [3.0, 4.0], [5.0, 6.0]];
        let column = Strided::of_mut(array.slice_mut(s![..;-1, 1]));
        assert_eq!(column.read(0, -2, 3).collect::<Vec<_>>(), [6.0, 4.0, 2.0]);
        column.write(0, -2, 2, |k| k as f32);
        assert_eq!(array, array![[1.0, 2.0], [3.0, 1.0], [5.0, 0.0]]);
    }

    #[test]
    #[should_panic = "outside its array"]
    fn refuses_a_line_that_leaves_the_array() {
        _ = Strided::of(&array![1.0f64, 2.0].view()).read(0, 1, 3);
    }
}
