//! Makes a datatype that holds another's data without its gaps.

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

impl Datatypes {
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
        let [mut ints, mut addresses, mut parts] = [0; 3];
        // SAFETY: the caller keeps the datatype live, each list has the length that its call is told, and each datatype
        // that we are given or make is released once.
        unsafe {
            ENVELOPE.get().ok()?(datatype.handle, &mut ints, &mut addresses, &mut parts, &mut 0);
            let (mut numbers, mut offsets, mut handles) =
                (vec![0; ints as usize], vec![0; addresses as usize], vec![0; parts as usize]);
            let (lists, list) = ((numbers.as_mut_ptr(), offsets.as_mut_ptr()), handles.as_mut_ptr());
            CONTENTS.get().ok()?(datatype.handle, ints, addresses, parts, lists.0, lists.1, list);
            let dense_part = |handle| {
                // What we are given is a copy, so committing it shows nowhere.
                let part = self.make(|made| {
                    made.write(handle);
                    Some(SUCCESS)
                })?;
                let dense = self.dense(part, keeps_elements);
                self.release(part);
                dense
            };
            let parts = Vec::from_iter(handles.into_iter().map(dense_part));
            let whole = match parts.iter().copied().collect::<Option<Vec<_>>>().as_deref() {
                None | Some([]) => None,
                Some([only]) => c_int::try_from(datatype.size / only.size.max(1)).ok().and_then(|count| {
                    self.make(|made| Some(CONTIGUOUS.get().ok()?(count, only.handle, made)))
                }),
                // Only a structure has several, and its numbers are their count and then the length of each.
                Some(fields) => self.join(fields, &numbers[1..]),
            };
            parts.into_iter().flatten().for_each(|part| self.release(part));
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
        unsafe {
            COMMIT.get().ok()?(&mut handle);
            self.describe(handle)
        }
    }
}
