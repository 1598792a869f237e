//! The part of UCP that putlane calls, resolved from `libucp.so.0` at run time. It spans UCX 1.13 to 1.22.

mod types;

use std::ffi::{c_uint, c_void};

use libloading::Library;
pub use types::*;

/// The API version that we ask for, and the oldest release that works.
pub const API_VERSION: (c_uint, c_uint) = (1, 13);

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// UCP's entry points.
        pub struct Ucp {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Ucp {
            /// Loads the library for good: it patches libc, which unloading would not undo.
            ///
            /// # Safety
            /// This runs UCX's constructors, which install signal handlers and rewrite the `mmap` family.
            pub unsafe fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the caller accepts the constructors' effects.
                let library = std::mem::ManuallyDrop::new(unsafe { Library::new("libucp.so.0") }?);
                // SAFETY: each type is the C prototype of its symbol, and the library is never unloaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    fn ucs_status_string(ucs_status_t) -> text;
    fn uct_query_components(*mut *mut handle, *mut c_uint) -> ucs_status_t;
    fn uct_release_component_list(*mut handle);
    fn ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    fn ucp_config_read(text, text, *mut handle) -> ucs_status_t;
    fn ucp_config_modify(handle, text, text) -> ucs_status_t;
    fn ucp_config_release(handle);
    fn ucp_init_version(c_uint, c_uint, *const ucp_params_t, handle, *mut handle) -> ucs_status_t;
    fn ucp_cleanup(handle);
    fn ucp_context_print_info(handle, *mut c_void);
    fn ucp_worker_create(handle, *const ucp_worker_params_t, *mut handle) -> ucs_status_t;
    fn ucp_worker_destroy(handle);
    fn ucp_worker_get_address(handle, *mut *mut c_void, *mut usize) -> ucs_status_t;
    fn ucp_worker_release_address(handle, *mut c_void);
    fn ucp_worker_set_am_recv_handler(handle, *const ucp_am_handler_param_t) -> ucs_status_t;
    fn ucp_worker_progress(handle) -> c_uint;
    fn ucp_ep_create(handle, *const ucp_ep_params_t, *mut handle) -> ucs_status_t;
    fn ucp_ep_flush_nbx(handle, *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_ep_close_nbx(handle, *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_mem_map(handle, *const ucp_mem_map_params_t, *mut handle) -> ucs_status_t;
    fn ucp_mem_unmap(handle, handle) -> ucs_status_t;
    fn ucp_rkey_pack(handle, handle, *mut *mut c_void, *mut usize) -> ucs_status_t;
    fn ucp_rkey_buffer_release(*mut c_void);
    fn ucp_ep_rkey_unpack(handle, *const c_void, *mut handle) -> ucs_status_t;
    fn ucp_rkey_destroy(handle);
    fn ucp_put_nbx(handle, *const c_void, usize, u64, handle, *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_get_nbx(handle, *mut c_void, usize, u64, handle, *const ucp_request_param_t) -> ucs_status_ptr_t;
    fn ucp_am_send_nbx(handle, c_uint, *const c_void, usize, *const c_void, usize, *const ucp_request_param_t)
        -> ucs_status_ptr_t;
    fn ucp_request_check_status(handle) -> ucs_status_t;
    fn ucp_request_free(handle);
}
