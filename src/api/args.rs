//! The arrays of one call.

use std::ops::Index;
use std::sync::Arc;

use keopsc_runtime::cuda;
use keopsc_runtime::strided::{Strided, Untyped};
use ndarray::{ArrayBase, ArrayRef, ArrayView, ArrayView1, Data as ArrayData, Dimension};

use super::binding::checked_len;
use super::{DeviceArray, Float};
use crate::base::{Dtype, Error, Result};
use crate::compiler::graph::Varies;
use crate::exec::cuda::{blas::View, download};
use crate::exec::{
    Buffer, Data, Dims, Element, Foreign, Integer, PairList, Place, SparseRows, Strides, compact_strides,
    for_each_line, system,
};

/// A borrowed array, or a number.
///
/// It is made with `into` from an `ndarray` array or view of any strides, a slice or a `Vec` of numbers or of points such as
/// `[f32; 3]`, a number, a [`DeviceArray`] or [`SparseRows`]. An array of one axis is one column, unless its variable is declared wider: then it holds row after
/// row. A matrix for each point, or as a parameter, may keep its two axes if its variable is declared.
#[derive(Clone, Debug)]
pub struct Operand<'a, T> {
    storage: Storage<'a, T>,
    pub(crate) shape: Dims,
    pub(crate) strides: Strides,
    /// Whether it is a slice, which has no shape of its own.
    pub(crate) is_flat: bool,
}

#[derive(Clone, Debug)]
enum Storage<'a, T> {
    Number(T),
    Borrowed(Data<'a, T>),
    /// An array that a solver has made.
    Shared(Arc<Buffer<f64>>),
    /// A copy of a GPU's array.
    Single(Arc<Vec<f32>>),
    Double(Arc<Vec<f64>>),
    /// A copy to keep.
    Own(Arc<Vec<T>>),
    Integers(Arc<Vec<Whole>>),
    /// No memory, on a GPU.
    Absent(Arc<cuda::Buffer>),
}

#[derive(Clone, Copy, Debug)]
struct Whole(i128);

impl Integer for Whole {
    fn whole(self) -> i128 {
        self.0
    }
}

impl<'a, T: Float> Operand<'a, T> {
    /// An integer variable. Its comparisons, sums and differences are exact in 64 bits, and its other arithmetic is in `f64`.
    ///
    /// ```
    /// # use keopsc::{Args, Operand, Reduction, ndarray::array};
    /// let ids = array![1 << 60, (1 << 60) + 1, 1_i64 << 60];
    /// let args = Args::<f32>::new().i("a", Operand::integers(ids.view())).j("b", Operand::integers(ids.view()));
    /// assert_eq!(Reduction::sum("a==b")?.run(&args)?, array![[2.0], [1.0], [2.0]].into_dyn());
    /// # Ok::<(), keopsc::Error>(())
    /// ```
    pub fn integers<E: Integer, D: Dimension>(view: ArrayView<'a, E, D>) -> Self {
        let storage = Storage::Borrowed(Data::Foreign(Foreign::of_integers(&view)));
        Self { storage, shape: view.shape().into(), strides: view.strides().into(), is_flat: false }
    }

    pub(crate) fn holds_integers(&self) -> bool {
        matches!(self.storage, Storage::Integers(_) | Storage::Borrowed(Data::Foreign(Foreign::Integers(..))))
    }

    /// A row-major copy on the host, which borrows nothing.
    pub(crate) fn copied(&self) -> Result<Operand<'static, T>> {
        if let Some(on_host) = self.downloaded()? {
            return on_host.copied();
        }
        fn all<E: Clone>(
            shape: &[usize],
            strides: &[isize],
            zero: E,
            read: impl Fn(isize, isize, &mut [E]),
        ) -> Result<Arc<Vec<E>>> {
            let len = checked_len(shape, "an array")?;
            system::check_host_has(len.saturating_mul(size_of::<E>()), "a copy of an array")?;
            let mut values = vec![zero; len];
            let mut rest = &mut values[..];
            for_each_line(shape, strides, |offset, stride, len| {
                read(offset, stride, rest.split_off_mut(..len).expect("it has room"));
                Ok(())
            })
            .map(|()| values.into())
        }
        let (shape, strides) = (&self.shape, &self.strides);
        let storage = match self.data() {
            Data::Foreign(Foreign::Integers(array, read, _)) => {
                Storage::Integers(all(shape, strides, Whole(0), |offset, stride, out| {
                    for (place, out) in (0..).zip(out) {
                        read(array, offset + place * stride, 0, std::slice::from_mut(&mut out.0));
                    }
                })?)
            }
            data => Storage::Own(all(shape, strides, T::default(), |offset, stride, out| {
                data.read(offset, stride, out)
            })?),
        };
        Ok(Operand { storage, shape: shape.clone(), strides: compact_strides(shape), is_flat: self.is_flat })
    }

    /// An array of another type. It is converted piece by piece as it is read, and the arithmetic is in `T`.
    ///
    /// ```
    /// # use keopsc::{Args, Operand, Reduction, half::f16, ndarray::array};
    /// let y = array![2048.0, 1.0].mapv(f16::from_f32);
    /// let args = Args::<f32>::new().j("y", Operand::converted(y.view()));
    /// assert_eq!(Reduction::sum("y")?.run(&args)?[[0, 0]], 2049.0); // which f16 cannot hold
    /// # Ok::<(), keopsc::Error>(())
    /// ```
    pub fn converted<E: Element, D: Dimension>(view: ArrayView<'a, E, D>) -> Self {
        let storage = Storage::Borrowed(Data::Foreign(Foreign::of(&view)));
        Self { storage, shape: view.shape().into(), strides: view.strides().into(), is_flat: false }
    }

    /// Another library's array on a GPU, for the Python package. It is not part of the stable API.
    #[doc(hidden)]
    pub fn on_device(buffer: &'a cuda::Buffer, shape: &[usize], strides: &[isize]) -> Result<Self> {
        buffer.check_holds(size_of::<T>(), shape, strides)?;
        let storage = Storage::Borrowed(Data::Device(buffer));
        Ok(Self { storage, shape: shape.into(), strides: strides.into(), is_flat: false })
    }

    pub(crate) fn of_buffer(buffer: &'a Buffer<T>) -> Self {
        let on_host = || Data::Values(Strided::of(&ArrayView1::from(&**buffer)));
        let storage = Storage::Borrowed(buffer.on_device().map_or_else(on_host, Data::Device));
        Self { storage, shape: buffer.shape.clone(), strides: compact_strides(&buffer.shape), is_flat: false }
    }

    pub(crate) fn shared(buffer: Arc<Buffer<f64>>) -> Self {
        let (shape, strides) = (buffer.shape.clone(), compact_strides(&buffer.shape));
        Self { storage: Storage::Shared(buffer), shape, strides, is_flat: false }
    }

    /// A copy on the host of a GPU's array, to be read as another type. It is not part of the stable API.
    #[doc(hidden)]
    pub fn converted_on_host<U: Float>(&self) -> Result<Operand<'static, U>> {
        let copy = self.downloaded()?.ok_or_else(|| Error::input("the array is not on a GPU"))?;
        let storage = match copy.storage {
            Storage::Single(values) => Storage::Single(values),
            Storage::Double(values) => Storage::Double(values),
            _ => unreachable!("it is a copy"),
        };
        Ok(Operand { storage, shape: copy.shape, strides: copy.strides, is_flat: copy.is_flat })
    }

    /// A copy on the host, if it is on a GPU.
    pub(crate) fn downloaded(&self) -> Result<Option<Self>> {
        let Data::Device(buffer) = self.data() else { return Ok(None) };
        let distinct = self.shape.iter().zip(&self.strides).filter(|(_, stride)| **stride != 0);
        let bytes = distinct.fold(size_of::<T>(), |bytes, (&len, _)| bytes.saturating_mul(len));
        system::check_host_has(bytes, "a copy of a device array")?;
        let (storage, strides) = match T::DTYPE {
            Dtype::F32 => download((buffer, 0), &self.shape, &self.strides)
                .map(|(values, strides)| (Storage::Single(values.into()), strides)),
            Dtype::F64 => download((buffer, 0), &self.shape, &self.strides)
                .map(|(values, strides)| (Storage::Double(values.into()), strides)),
        }?;
        Ok(Some(Self { storage, strides, ..self.clone() }))
    }

    /// The same array in a GPU's memory, where it is row-major with the `distinct` shape, and is broadcast from that.
    pub(crate) fn moved<'b>(&self, memory: &'b cuda::Buffer, distinct: &[usize]) -> Operand<'b, T> {
        let mut strides = compact_strides(distinct);
        strides
            .iter_mut()
            .zip(distinct.iter().zip(&self.shape))
            .for_each(|(stride, (own, len))| *stride *= isize::from(own == len));
        let storage = Storage::Borrowed(Data::Device(memory));
        Operand { storage, shape: self.shape.clone(), strides, is_flat: self.is_flat }
    }

    /// A matrix that is on a GPU.
    pub(crate) fn view(&self) -> View {
        let Data::Device(memory) = self.data() else { unreachable!("it is on a GPU") };
        View::strided::<T>(memory, [self.shape[0], self.shape[1]], [self.strides[0], self.strides[1]])
    }

    /// The same array, if it is on a GPU and holds `f64`.
    pub(crate) fn in_double(&self) -> Option<Operand<'a, f64>> {
        let (Storage::Borrowed(Data::Device(buffer)), Dtype::F64) = (&self.storage, T::DTYPE) else {
            return None;
        };
        let storage = Storage::Borrowed(Data::Device(buffer));
        Some(Operand {
            storage,
            shape: self.shape.clone(),
            strides: self.strides.clone(),
            is_flat: self.is_flat,
        })
    }

    /// The same array, read with all its digits.
    pub(crate) fn widened(&self) -> Operand<'a, f64> {
        let storage = match &self.storage {
            Storage::Number(number) => Storage::Number(number.to_f64()),
            Storage::Borrowed(Data::Values(values)) => {
                let array = Untyped::of_strided(*values);
                Storage::Borrowed(Data::Foreign(match T::DTYPE {
                    Dtype::F32 => Foreign::of_untyped::<f32>(array),
                    Dtype::F64 => Foreign::of_untyped::<f64>(array),
                }))
            }
            Storage::Borrowed(Data::Foreign(values)) => Storage::Borrowed(Data::Foreign(values.widened())),
            Storage::Shared(buffer) => Storage::Shared(buffer.clone()),
            Storage::Single(values) => Storage::Single(values.clone()),
            Storage::Double(values) => Storage::Double(values.clone()),
            Storage::Own(values) => {
                Storage::Double(Arc::new(values.iter().map(|value| value.to_f64()).collect()))
            }
            Storage::Integers(values) => Storage::Integers(values.clone()),
            Storage::Borrowed(_) | Storage::Absent(_) => unreachable!("these are not values on the host"),
        };
        Operand { storage, shape: self.shape.clone(), strides: self.strides.clone(), is_flat: self.is_flat }
    }

    /// An array with no memory, for a plan that is made before its arrays.
    pub(crate) fn placeholder<const N: usize>(place: Place<'_>, shape: [usize; N]) -> Result<Self> {
        checked_len(&shape, "an array")?;
        let absent = place.map(|gpu| gpu.alloc(0).map(Arc::new)).transpose()?;
        let storage = absent.map_or(Storage::Number(T::default()), Storage::Absent);
        Ok(Self { storage, shape: shape[..].into(), strides: [0; N][..].into(), is_flat: false })
    }

    pub(crate) fn data(&self) -> Data<'_, T> {
        match &self.storage {
            Storage::Number(number) => {
                Data::Values(Strided::of(&ArrayView1::from(std::slice::from_ref(number))))
            }
            Storage::Borrowed(data) => *data,
            Storage::Shared(buffer) => Data::Foreign(Foreign::of(&ArrayView1::from(&buffer[..]))),
            Storage::Single(values) => Data::Foreign(Foreign::of(&ArrayView1::from(&values[..]))),
            Storage::Double(values) => Data::Foreign(Foreign::of(&ArrayView1::from(&values[..]))),
            Storage::Own(values) => Data::Values(Strided::of(&ArrayView1::from(&values[..]))),
            Storage::Integers(values) => Data::Foreign(Foreign::of_integers(&ArrayView1::from(&values[..]))),
            Storage::Absent(buffer) => Data::Device(buffer),
        }
    }
}

impl<T: Float> From<T> for Operand<'_, T> {
    fn from(number: T) -> Self {
        Self { storage: Storage::Number(number), shape: Dims::new(), strides: Strides::new(), is_flat: false }
    }
}

impl<'a, T: Float, D: Dimension> From<ArrayView<'a, T, D>> for Operand<'a, T> {
    fn from(view: ArrayView<'a, T, D>) -> Self {
        let storage = Storage::Borrowed(Data::Values(Strided::of(&view)));
        Self { storage, shape: view.shape().into(), strides: view.strides().into(), is_flat: false }
    }
}

impl<'a, T: Float, S: ArrayData<Elem = T>, D: Dimension> From<&'a ArrayBase<S, D>> for Operand<'a, T> {
    fn from(array: &'a ArrayBase<S, D>) -> Self {
        array.view().into()
    }
}

impl<'a, T: Float> From<&'a [T]> for Operand<'a, T> {
    fn from(slice: &'a [T]) -> Self {
        Self { is_flat: true, ..ArrayView1::from(slice).into() }
    }
}

impl<'a, T: Float, const N: usize> From<&'a [T; N]> for Operand<'a, T> {
    fn from(array: &'a [T; N]) -> Self {
        array.as_slice().into()
    }
}

impl<'a, T: Float> From<&'a Vec<T>> for Operand<'a, T> {
    fn from(vector: &'a Vec<T>) -> Self {
        vector.as_slice().into()
    }
}

impl<'a, T: Float, D: Dimension> From<&'a ArrayRef<T, D>> for Operand<'a, T> {
    fn from(array: &'a ArrayRef<T, D>) -> Self {
        array.view().into()
    }
}

impl<'a, T: Float, const D: usize> From<&'a [[T; D]]> for Operand<'a, T> {
    fn from(points: &'a [[T; D]]) -> Self {
        ndarray::aview2(points).into()
    }
}

impl<'a, T: Float, const D: usize, const N: usize> From<&'a [[T; D]; N]> for Operand<'a, T> {
    fn from(points: &'a [[T; D]; N]) -> Self {
        points.as_slice().into()
    }
}

impl<'a, T: Float, const D: usize> From<&'a Vec<[T; D]>> for Operand<'a, T> {
    fn from(points: &'a Vec<[T; D]>) -> Self {
        points.as_slice().into()
    }
}

impl<'a, T: Float> From<&'a DeviceArray<T>> for Operand<'a, T> {
    fn from(array: &'a DeviceArray<T>) -> Self {
        Self::of_buffer(&array.buffer)
    }
}

impl<'a, T: Float> From<&'a SparseRows> for Operand<'a, T> {
    fn from(rows: &'a SparseRows) -> Self {
        let (storage, shape) = (Storage::Borrowed(Data::Foreign(Foreign::Sparse(rows))), rows.shape());
        Self { storage, shape: shape[..].into(), strides: compact_strides(&shape), is_flat: false }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Entry<'a, T> {
    pub name: &'a str,
    pub role: Option<Varies>,
    pub operand: Operand<'a, T>,
}

/// Up to this many arrays are bound without allocating.
const INLINE_ENTRIES: usize = 8;

/// A `SmallVec` would not let a long borrow stand in for a short one.
#[derive(Clone, Debug)]
pub(crate) struct Entries<'a, T> {
    first: [Option<Entry<'a, T>>; INLINE_ENTRIES],
    rest: Vec<Entry<'a, T>>,
}

impl<'a, T> Entries<'a, T> {
    fn push(&mut self, entry: Entry<'a, T>) {
        match self.first.iter_mut().find(|slot| slot.is_none()) {
            Some(slot) => *slot = Some(entry),
            None => self.rest.push(entry),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry<'a, T>> {
        self.first.iter().map_while(Option::as_ref).chain(&self.rest)
    }
}

impl<'a, T> Index<usize> for Entries<'a, T> {
    type Output = Entry<'a, T>;

    fn index(&self, place: usize) -> &Entry<'a, T> {
        match self.first.get(place) {
            Some(slot) => slot.as_ref().expect("the entry was bound"),
            None => &self.rest[place - INLINE_ENTRIES],
        }
    }
}

/// Binds the variables of a formula to arrays, and says which pairs are kept. Nothing is copied.
///
/// Axes before those named below are batch axes, which broadcast as in NumPy. A variable with no name goes by its
/// position, as `"0"`. An array that the formula does not use still sets N or M.
///
/// ```
/// # use keopsc::{Args, Reduction, ndarray::array};
/// // Two molecules, of two points and one: a point meets only those of its own molecule.
/// let x = array![1.0, 2.0, 5.0];
/// let args = Args::new().i("x", &x).j("y", &x).blocks(&[[2, 2], [1, 1]]);
/// assert_eq!(Reduction::sum("x*y")?.run(&args)?, array![[3.0], [6.0], [25.0]].into_dyn());
/// # Ok::<(), keopsc::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Args<'a, T> {
    pub(crate) entries: Entries<'a, T>,
    pub(crate) ranges: Option<&'a [[usize; 4]]>,
    pub(crate) blocks: Option<&'a [[usize; 2]]>,
    pub(crate) pairs: Option<&'a PairList>,
    pub(crate) is_settled: bool,
}

impl<T: Float> Default for Args<'_, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, T: Float> Args<'a, T> {
    /// No arrays, and every pair.
    pub fn new() -> Self {
        Self {
            entries: Entries { first: [const { None }; INLINE_ENTRIES], rest: Vec::new() },
            ranges: None,
            blocks: None,
            pairs: None,
            is_settled: false,
        }
    }

    pub(super) fn bind(mut self, name: &'a str, role: Option<Varies>, operand: Operand<'a, T>) -> Self {
        self.entries.push(Entry { name, role, operand });
        self
    }

    /// The same variables and pairs, with another array in each place.
    pub(crate) fn map<'b>(
        &self,
        mut array: impl FnMut(usize, &Operand<'a, T>) -> Result<Operand<'b, T>>,
    ) -> Result<Args<'b, T>>
    where
        'a: 'b,
    {
        let none = Args {
            ranges: self.ranges,
            blocks: self.blocks,
            pairs: self.pairs,
            is_settled: self.is_settled,
            ..Args::new()
        };
        self.entries.iter().enumerate().try_fold(none, |args, (place, entry)| {
            Ok(args.bind(entry.name, entry.role, array(place, &entry.operand)?))
        })
    }

    /// A variable of i: an (N, d) array, or an (N) one for d = 1.
    pub fn i(self, name: &'a str, array: impl Into<Operand<'a, T>>) -> Self {
        self.bind(name, Some(Varies::I), array.into())
    }

    /// A variable of j: an (M, d) array, or an (M) one for d = 1.
    pub fn j(self, name: &'a str, array: impl Into<Operand<'a, T>>) -> Self {
        self.bind(name, Some(Varies::J), array.into())
    }

    /// A variable of the pair: an (N, M, d) array, or an (N, M) one for d = 1. With [`Self::pairs`], it has a row for each
    /// listed pair.
    pub fn ij(self, name: &'a str, array: impl Into<Operand<'a, T>>) -> Self {
        self.bind(name, Some(Varies::PAIR), array.into())
    }

    /// A parameter: a (d) array, or a number.
    pub fn param(self, name: &'a str, array: impl Into<Operand<'a, T>>) -> Self {
        self.bind(name, Some(Varies::ONCE), array.into())
    }

    /// A variable whose role the reduction knows: one that is declared, a tangent or a cotangent.
    ///
    /// A tangent has the shape of its variable, and a cotangent that of its output. A number stands for all entries.
    pub fn with(self, name: &'a str, array: impl Into<Operand<'a, T>>) -> Self {
        self.bind(name, None, array.into())
    }

    /// Takes each array as its shape says, though it could be meant otherwise: for a `vmap`, whose batch axis no user
    /// chose. It is not part of the stable API.
    #[doc(hidden)]
    pub fn settled(self, is_settled: bool) -> Self {
        Self { is_settled, ..self }
    }

    /// Keeps only the pairs in these disjoint, half-open rectangles `[i0, i1, j0, j1]`, in every batch element.
    pub fn ranges(self, ranges: &'a [[usize; 4]]) -> Self {
        Self { ranges: Some(ranges), ..self }
    }

    /// Keeps only diagonal blocks of these sizes `[rows, columns]`, which must add up to N and M. With ranges as
    /// well, a pair must be in both.
    pub fn blocks(self, blocks: &'a [[usize; 2]]) -> Self {
        Self { blocks: Some(blocks), ..self }
    }

    /// Keeps only the listed pairs, at a cost that follows their number. An array with a value for each pair, given or
    /// computed, then has one row for each of them.
    pub fn pairs(self, pairs: &'a PairList) -> Self {
        Self { pairs: Some(pairs), ..self }
    }
}
