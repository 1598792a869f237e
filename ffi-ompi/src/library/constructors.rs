//! Asks how a datatype was constructed, and constructs one that holds its data without the gaps.

use std::ffi::c_int;

use putlane_core::ompi::operands::Datatype;
use putlane_core::ompi::requests::SUCCESS;

use super::datatypes::Datatypes;
use crate::symbols::functions;

type Made = *mut usize;

functions! {
    ENVELOPE: unsafe extern "C" fn(usize, *mut c_int, *mut c_int, *mut c_int, *mut c_int) -> c_int =
        c"PMPI_Type_get_envelope";
    CONTENTS: unsafe extern "C" fn(usize, c_int, c_int, c_int, *mut c_int, *mut isize, Made) -> c_int =
        c"PMPI_Type_get_contents";
    CONTIGUOUS: unsafe extern "C" fn(c_int, usize, Made) -> c_int = c"PMPI_Type_contiguous";
    STRUCT: unsafe extern "C" fn(c_int, *const c_int, *const isize, *const usize, Made) -> c_int =
        c"PMPI_Type_create_struct";
    RESIZED: unsafe extern "C" fn(usize, isize, isize, Made) -> c_int = c"PMPI_Type_create_resized";
    COMMIT: unsafe extern "C" fn(Made) -> c_int = c"PMPI_Type_commit";
}

/// How a derived datatype was made.
struct Contents {
    numbers: Vec<c_int>,
    /// Copies of the datatypes that it was made of, which must be released.
    parts: Vec<Datatype>,
}

/// Its combiner, and the lengths of the three lists that it was made from.
///
/// # Safety
/// The datatype must be live.
unsafe fn envelope(datatype: Datatype) -> Option<(c_int, [c_int; 3])> {
    let [mut numbers, mut addresses, mut parts, mut combiner] = [0; 4];
    // SAFETY: the caller keeps the datatype live, and the outputs are live locals.
    unsafe { ENVELOPE.get().ok()?(datatype.handle, &mut numbers, &mut addresses, &mut parts, &mut combiner) };
    Some((combiner, [numbers, addresses, parts]))
}

impl Datatypes {
    /// Whether its blocks are close together or evenly spaced, as within one array. If its first and its last byte are
    /// host memory, so is the rest.
    ///
    /// # Safety
    /// The datatype must be live.
    pub unsafe fn is_regular(&self, datatype: Datatype) -> bool {
        /// Those of a duplicate, a contiguous datatype, both vectors, both arrays and a resized datatype.
        const COMBINERS: [c_int; 7] = [1, 2, 3, 5, 12, 13, 17];
        const PAGE: u64 = 4096;
        if datatype.is_contiguous || datatype.bounds.len <= PAGE {
            return true;
        }
        // SAFETY: the caller keeps the datatype live, and its one part is ours until it is released.
        unsafe {
            let is_even = envelope(datatype).is_some_and(|(combiner, _)| COMBINERS.contains(&combiner));
            let Some(Contents { parts, .. }) = is_even.then(|| self.contents(datatype)).flatten() else {
                return false;
            };
            let is_regular = parts.iter().all(|&part| self.is_regular(part));
            parts.into_iter().for_each(|part| self.release(part));
            is_regular
        }
    }

    /// # Safety
    /// The datatype must be live and derived.
    unsafe fn contents(&self, datatype: Datatype) -> Option<Contents> {
        // SAFETY: the caller keeps the datatype live, and each list has the length that its call is told.
        unsafe {
            let (_, [ints, addresses, count]) = envelope(datatype)?;
            let (mut numbers, mut offsets, mut handles) =
                (vec![0; ints as usize], vec![0; addresses as usize], vec![0; count as usize]);
            let (numbers_at, offsets_at, handles_at) =
                (numbers.as_mut_ptr(), offsets.as_mut_ptr(), handles.as_mut_ptr());
            CONTENTS.get().ok()?(datatype.handle, ints, addresses, count, numbers_at, offsets_at, handles_at);
            let parts = handles.into_iter().map(|handle| self.commit(handle)).collect::<Option<_>>()?;
            Some(Contents { numbers, parts })
        }
    }

    /// A committed datatype whose items have the same size and follow each other without a gap. With `keeps_elements`
    /// they have the same elements too, and else they may be bytes. It must be [released](Self::release).
    ///
    /// `None` if there is no such datatype: the padding of an element such as `MPI_DOUBLE_INT` cannot be taken out.
    ///
    /// # Safety
    /// The datatype must be live.
    pub unsafe fn dense(&self, datatype: Datatype, keeps_elements: bool) -> Option<Datatype> {
        // SAFETY: the caller keeps the datatype live, and the others are ours.
        unsafe {
            match c_int::try_from(datatype.size) {
                _ if datatype.is_contiguous => {
                    self.retain(datatype);
                    Some(datatype)
                }
                Ok(size) if !keeps_elements => {
                    self.make(|made| Some(CONTIGUOUS.get().ok()?(size, self.byte, made)))
                }
                _ if datatype.is_predefined => None,
                _ => self.rebuild(datatype, keeps_elements),
            }
        }
    }

    /// Makes a derived datatype anew from the dense forms of those that it was made of.
    ///
    /// # Safety
    /// The datatype must be live.
    unsafe fn rebuild(&self, datatype: Datatype, keeps_elements: bool) -> Option<Datatype> {
        // SAFETY: the caller keeps the datatype live, and each datatype that we are given or make is released once.
        unsafe {
            let Contents { numbers, parts } = self.contents(datatype)?;
            let dense = Vec::from_iter(parts.iter().map(|&part| self.dense(part, keeps_elements)));
            let whole = match dense.iter().copied().collect::<Option<Vec<_>>>().as_deref() {
                None | Some([]) => None,
                Some([only]) => c_int::try_from(datatype.size / only.size.max(1)).ok().and_then(|count| {
                    self.make(|made| Some(CONTIGUOUS.get().ok()?(count, only.handle, made)))
                }),
                // Only a structure has several, and its numbers are their count and then the length of each.
                Some(fields) => self.join(fields, &numbers[1..]),
            };
            dense.into_iter().flatten().chain(parts).for_each(|part| self.release(part));
            whole
        }
    }

    /// A structure of so many items of each field, with no padding.
    ///
    /// # Safety
    /// The fields must be live and dense, and each must have a length.
    unsafe fn join(&self, fields: &[Datatype], lengths: &[c_int]) -> Option<Datatype> {
        let (mut offsets, mut size) = (Vec::new(), 0);
        for (field, &length) in fields.iter().zip(lengths) {
            offsets.push(size);
            size += field.size as isize * length as isize;
        }
        let (count, handles) =
            (fields.len() as c_int, Vec::from_iter(fields.iter().map(|field| field.handle)));
        // SAFETY: the caller keeps the fields live, and each list has an entry for each of them.
        unsafe {
            let (lengths, offsets, handles) = (lengths.as_ptr(), offsets.as_ptr(), handles.as_ptr());
            let padded =
                self.make(|made| Some(STRUCT.get().ok()?(count, lengths, offsets, handles, made)))?;
            let exact = self.make(|made| Some(RESIZED.get().ok()?(padded.handle, 0, size, made)));
            self.release(padded);
            exact
        }
    }

    /// Commits the datatype that a constructor stores.
    ///
    /// # Safety
    /// A constructor that returns `MPI_SUCCESS` must have stored a live datatype.
    unsafe fn make(&self, construct: impl FnOnce(Made) -> Option<c_int>) -> Option<Datatype> {
        let mut handle = 0;
        construct(&mut handle).filter(|&code| code == SUCCESS)?;
        // SAFETY: the constructor has succeeded.
        unsafe { self.commit(handle) }
    }

    /// # Safety
    /// The datatype must be live.
    unsafe fn commit(&self, mut handle: usize) -> Option<Datatype> {
        // SAFETY: the caller keeps the datatype live.
        unsafe {
            COMMIT.get().ok()?(&mut handle);
            self.describe(handle)
        }
    }
}
