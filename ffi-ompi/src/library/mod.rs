//! What we ask of Open MPI about communicators, requests and its own components.

mod constructors;
mod datatypes;
mod request_fields;
mod topology;

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use putlane_core::collective::{Operation, Reduction};
use putlane_core::ompi::collectives::{NUMBERS, Number, OPERATIONS};
use putlane_core::ompi::operands::{CommShape, Datatype, Mpi, Piece};
use putlane_core::ompi::requests::{CallOutcome, MpiStatus, SUCCESS};
use putlane_core::ompi::support::Pml;
use putlane_platform::{Error, ErrorKind, Result};

use self::datatypes::Datatypes;
use self::request_fields::RequestFields;
use crate::symbols::{self, Function, functions};

type Query = unsafe extern "C" fn(usize, *mut c_int) -> c_int;
type CallHandler = unsafe extern "C-unwind" fn(usize, c_int) -> c_int;

functions! {
    COMM_RANK: Query = c"PMPI_Comm_rank";
    COMM_SIZE: Query = c"PMPI_Comm_size";
    COMM_REMOTE_SIZE: Query = c"PMPI_Comm_remote_size";
    COMM_TEST_INTER: Query = c"PMPI_Comm_test_inter";
    EXTERNAL_SIZE: unsafe extern "C" fn(usize, c_int, usize, *mut isize) -> c_int = c"PMPI_Pack_external_size";
    WINDOW_NAME: unsafe extern "C" fn(usize, *mut u8, *mut c_int) -> c_int = c"PMPI_Win_get_name";
    GET_STATUS: unsafe extern "C" fn(usize, *mut c_int, *mut MpiStatus) -> c_int = c"PMPI_Request_get_status";
    REQUEST_FREE: unsafe extern "C" fn(*mut usize) -> c_int = c"PMPI_Request_free";
    FINALIZED: unsafe extern "C" fn(*mut c_int) -> c_int = c"PMPI_Finalized";
    COMM_CALL_HANDLER: CallHandler = c"PMPI_Comm_call_errhandler";
    WINDOW_CALL_HANDLER: CallHandler = c"PMPI_Win_call_errhandler";
    FILE_CALL_HANDLER: CallHandler = c"PMPI_File_call_errhandler";
    PROGRESS: unsafe extern "C" fn() = c"opal_progress";
    REGISTER_PROGRESS: unsafe extern "C" fn(extern "C" fn() -> c_int) -> c_int = c"opal_progress_register";
    QUERY_UCP_CONTEXT: unsafe extern "C" fn(*mut c_void, *mut UcpAttributes) -> i8 = c"ucp_context_query";
}

/// The address of one of Open MPI's predefined objects, which is its handle.
pub fn predefined(name: &CStr) -> Result<usize> {
    let found = symbols::variable::<c_void>(name).map(|object| object.as_ptr() as usize);
    found.ok_or_else(|| Error::new(ErrorKind::Usage, format_args!("this Open MPI has no {name:?}")))
}

/// Those of some predefined objects that this build has.
fn by_handle<T>(named: impl Iterator<Item = (T, &'static CStr)>) -> Vec<(usize, T)> {
    named.filter_map(|(meaning, name)| Some((predefined(name).ok()?, meaning))).collect()
}

/// The running Open MPI. The handles and arrays that it is shown must be NULL or what the program passed for them.
pub struct Library {
    pub datatypes: Datatypes,
    pub requests: RequestFields,
    pub null_request: usize,
    null_comm: usize,
    no_op: usize,
    null_message: usize,
    /// The handles that the kernels reduce, and reduce by.
    numbers: Vec<(usize, Number)>,
    operations: Vec<(usize, Operation)>,
}

impl Library {
    /// Finds the predefined objects.
    pub fn find() -> Result<Self> {
        let numbers =
            NUMBERS.iter().flat_map(|&(number, names)| names.iter().map(move |&name| (number, name)));
        Ok(Self {
            numbers: by_handle(numbers),
            operations: by_handle(OPERATIONS.into_iter()),
            datatypes: Datatypes::find(predefined)?,
            requests: RequestFields::find(predefined)?,
            null_request: predefined(c"ompi_request_null")?,
            null_comm: predefined(c"ompi_mpi_comm_null")?,
            no_op: predefined(c"ompi_mpi_op_no_op")?,
            null_message: predefined(c"ompi_message_no_proc")?,
        })
    }

    /// The predefined datatypes that most programs use.
    pub fn common_datatypes(&self) -> impl Iterator<Item = usize> {
        let Datatypes { byte, packed, null, .. } = self.datatypes;
        let others = [byte, packed, null].into_iter().chain(predefined(c"ompi_mpi_char"));
        self.numbers.iter().map(|&(handle, _)| handle).chain(others)
    }

    /// How the kernels reduce a piece by this operator, if they can.
    pub fn reduction(&self, Piece { datatype, .. }: &Piece, op: usize) -> Option<Reduction> {
        let (_, number) = self.numbers.iter().find(|&&(handle, _)| handle == datatype.handle)?;
        number.reduction(datatype.size, self.operations.iter().find(|&&(handle, _)| handle == op)?.1)
    }

    fn ask(&self, query: &Function<Query>, comm: usize) -> Option<c_int> {
        let mut answer = 0;
        // SAFETY: the handle is the program's, and is not one that would raise an error in another call's name.
        (comm != 0 && comm != self.null_comm && unsafe { query.get().ok()?(comm, &mut answer) } == SUCCESS)
            .then_some(answer)
    }
}

impl Mpi for Library {
    fn datatype(&self, handle: usize) -> Option<Datatype> {
        // SAFETY: the handle is the program's.
        unsafe { self.datatypes.describe(handle) }
    }

    fn byte(&self) -> Option<Datatype> {
        self.datatype(self.datatypes.byte)
    }

    fn group(&self, comm: usize) -> Option<CommShape> {
        let number = |query| self.ask(query, comm).map(|answer| answer as usize);
        let remote_size = if number(&COMM_TEST_INTER)? != 0 { number(&COMM_REMOTE_SIZE) } else { None };
        Some(CommShape { rank: number(&COMM_RANK)?, size: number(&COMM_SIZE)?, remote_size })
    }

    fn neighbors<T>(&self, comm: usize, are_sources: bool, look: impl FnOnce(&[i32]) -> T) -> Option<T> {
        // SAFETY: the handle is the program's, and has been found to be a communicator's.
        unsafe { topology::neighbors(comm, self.ask(&COMM_RANK, comm)?, are_sources, look) }
    }

    fn is_null_message(&self, message: usize) -> bool {
        message == self.null_message
    }

    fn is_no_op(&self, op: usize) -> bool {
        op == self.no_op
    }

    fn external_size(&self, representation: usize, count: u64, datatype: Datatype) -> Option<u64> {
        let mut size = 0;
        // SAFETY: the name is the program's, the datatype is committed, and the output is a live local.
        unsafe { EXTERNAL_SIZE.get().ok()?(representation, count as c_int, datatype.handle, &mut size) };
        u64::try_from(size).ok()
    }

    fn int(&self, array: usize, index: usize) -> Option<i32> {
        // SAFETY: MPI requires the program's array to be as long as the core takes it to be.
        (array != 0).then(|| unsafe { (array as *const i32).add(index).read() })
    }

    fn word(&self, array: usize, index: usize) -> Option<usize> {
        // SAFETY: MPI requires the program's array to be as long as the core takes it to be.
        (array != 0).then(|| unsafe { (array as *const usize).add(index).read() })
    }
}

/// # Safety
/// The window must be live.
pub unsafe fn window_name(window: usize) -> Result<String> {
    // This is far more than Open MPI's MPI_MAX_OBJECT_NAME.
    let (mut name, mut len) = ([0; 1024], 0);
    // SAFETY: the caller keeps the window live, and the outputs are live locals.
    unsafe { WINDOW_NAME.get()?(window, name.as_mut_ptr(), &mut len) };
    Ok(String::from_utf8_lossy(&name[..len as usize]).into())
}

/// How a request has ended, if it has. It stays as it is.
///
/// # Safety
/// The request must be live.
pub unsafe fn peek(request: usize) -> Result<Option<CallOutcome>> {
    let (mut is_complete, mut status) = (0, MpiStatus::default());
    // SAFETY: the caller keeps the request live, and the outputs are live locals.
    let code = unsafe { GET_STATUS.get()?(request, &mut is_complete, &mut status) };
    Ok((is_complete != 0).then(|| CallOutcome::of(code, status)))
}

/// # Safety
/// The request must be live, and nobody else's to free.
pub unsafe fn free_request(mut request: usize) -> Result<()> {
    // SAFETY: the caller has promised a live request that is ours to free.
    unsafe { REQUEST_FREE.get()?(&mut request) };
    Ok(())
}

/// Whether MPI has begun to refuse calls, which it does before it stops making progress.
pub fn is_finalized() -> Result<bool> {
    let mut answer = 0;
    // SAFETY: MPI allows this call at any time.
    unsafe { FINALIZED.get()?(&mut answer) };
    Ok(answer != 0)
}

/// Makes one round of progress.
pub fn make_progress() -> Result<()> {
    // SAFETY: any thread may do so during one of MPI's calls.
    unsafe { PROGRESS.get()?() };
    Ok(())
}

/// Has Open MPI call a function whenever it makes progress. Asking twice is the same as asking once.
pub fn call_on_progress(function: extern "C" fn() -> c_int) -> Result<()> {
    // SAFETY: the function lives as long as the process.
    unsafe { REGISTER_PROGRESS.get()?(function) };
    Ok(())
}

/// `ucp_context_attr_t`, as far as we ask for it.
#[repr(C)]
#[derive(Default)]
struct UcpAttributes {
    field_mask: u64,
    request_size: usize,
    thread_mode: c_int,
    memory_types: u64,
}

/// The PML, once MPI has selected one.
pub fn pml() -> Option<Pml> {
    match symbols::component_name(c"mca_pml_base_selected_component").unwrap_or(c"unknown").to_bytes() {
        b"" => None,
        b"ucx" => Some(Pml::Ucx { has_cuda: ucx_has_cuda().unwrap_or(false) }),
        // Open MPI unloads a BTL that it does not use.
        _ => Some(Pml::Other { has_smcuda: symbols::is_loaded("mca_btl_smcuda.") }),
    }
}

/// Whether the UCX in this process takes GPU memory. Where it does not serve the PML, its loaded modules tell.
pub fn ucx_takes_gpu_memory() -> bool {
    match pml() {
        Some(Pml::Ucx { has_cuda }) => has_cuda,
        _ => symbols::is_loaded("libuct_cuda."),
    }
}

/// Asks the PML's own context, since `UCX_TLS` and the installed modules both have a say.
fn ucx_has_cuda() -> Option<bool> {
    const FIELD_MEMORY_TYPES: u64 = 1 << 2;
    const MEMORY_TYPE_CUDA: u64 = 1 << 1;
    let module = symbols::variable::<u8>(c"ompi_pml_ucx")?;
    let mut attributes = UcpAttributes { field_mask: FIELD_MEMORY_TYPES, ..UcpAttributes::default() };
    // SAFETY: the module is what every PML has, as `mca_pml` is, and then the context. UCX writes only what is asked.
    unsafe {
        let context = ptr::NonNull::new(module.add(symbols::size_of_variable(c"mca_pml")?).cast().read())?;
        QUERY_UCP_CONTEXT.get().ok()?(context.as_ptr(), &mut attributes);
    }
    Some(attributes.memory_types & MEMORY_TYPE_CUDA != 0)
}

/// An object that has an error handler.
#[derive(Clone, Copy)]
pub enum HandlerOwner {
    World,
    Comm(usize),
    Window(usize),
    File(usize),
}

impl HandlerOwner {
    /// Reports a failure of ours as Open MPI would one of its own, and returns the code unless that ends the job.
    ///
    /// # Safety
    /// The handle must be the program's.
    pub unsafe fn raise(self, kind: ErrorKind) -> c_int {
        const ERR_BUFFER: c_int = 1;
        const ERR_OTHER: c_int = 16;
        const ERR_INTERN: c_int = 17;
        const ERR_NO_MEM: c_int = 39;
        let code = match kind {
            ErrorKind::Argument => ERR_BUFFER,
            ErrorKind::System => ERR_NO_MEM,
            ErrorKind::Internal => ERR_INTERN,
            _ => ERR_OTHER,
        };
        let (call_handler, handle) = match self {
            Self::World => (&COMM_CALL_HANDLER, predefined(c"ompi_mpi_comm_world").unwrap_or(0)),
            Self::Comm(comm) => (&COMM_CALL_HANDLER, comm),
            Self::Window(window) => (&WINDOW_CALL_HANDLER, window),
            Self::File(file) => (&FILE_CALL_HANDLER, file),
        };
        if let Ok(call_handler) = call_handler.get() {
            // SAFETY: the caller has promised the program's handle.
            unsafe { call_handler(handle, code) };
        }
        code
    }
}
