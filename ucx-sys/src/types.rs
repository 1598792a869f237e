//! UCP's structures and constants, under their C names.
//!
//! A structure ends at the last field that we use: UCP reads only the fields named in its mask.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Any of UCP's opaque handles.
pub type handle = *mut c_void;
pub type ucs_status_t = i8;
/// Null for "done", a small negative number for an error, else a request.
pub type ucs_status_ptr_t = *mut c_void;

pub type ucp_err_handler_cb_t = unsafe extern "C" fn(arg: *mut c_void, ep: handle, status: ucs_status_t);
pub type ucp_am_recv_callback_t = unsafe extern "C" fn(
    arg: *mut c_void,
    header: *const c_void,
    header_length: usize,
    data: *mut c_void,
    length: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t;

macro_rules! declare {
    (
        $(const $constant:ident: $kind:ty = $value:expr;)*
        ---
        $(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*
    ) => {
        $(pub const $constant: $kind = $value;)*
        $(
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function pointer.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        /// Every constant with its value, for checking against the real headers.
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($constant), $constant as i64)),*];
        /// Every field with its structure, offset and size, for checking against the real headers.
        pub const FIELDS: &[(&str, &str, usize, usize)] = &[$($(
            (stringify!($name), stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())
        ),*),*];
    };
}

declare! {
    const UCS_OK: ucs_status_t = 0;
    const UCS_INPROGRESS: ucs_status_t = 1;
    const UCS_ERR_LAST: ucs_status_t = -100;
    const UCS_THREAD_MODE_SERIALIZED: c_uint = 1;
    const UCS_MEMORY_TYPE_HOST: c_uint = 0;
    const UCS_MEMORY_TYPE_CUDA: c_uint = 1;
    const UCP_PARAM_FIELD_FEATURES: u64 = 1;
    const UCP_PARAM_FIELD_MT_WORKERS_SHARED: u64 = 1 << 5;
    const UCP_FEATURE_RMA: u64 = 1 << 1;
    const UCP_FEATURE_AM: u64 = 1 << 6;
    const UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;
    const UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
    const UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    const UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    const UCP_ERR_HANDLING_MODE_NONE: c_uint = 0;
    const UCP_ERR_HANDLING_MODE_PEER: c_uint = 1;
    const UCP_EP_CLOSE_FLAG_FORCE: u32 = 1;
    const UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1;
    const UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    const UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
    const UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1;
    const UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1;
    const UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    const UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
    const UCP_AM_FLAG_WHOLE_MSG: u32 = 1;
    const UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
    const UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;
    const UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    const UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
    const UCP_OP_ATTR_FIELD_MEMH: u32 = 1 << 8;
    const UCP_OP_ATTR_FLAG_NO_IMM_CMPL: u32 = 1 << 16;
    ---
    struct ucp_params_t {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: handle,
        request_cleanup: handle,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
    }
    struct ucp_worker_params_t {
        field_mask: u64,
        thread_mode: c_uint,
    }
    struct ucp_err_handler_t {
        cb: Option<ucp_err_handler_cb_t>,
        arg: *mut c_void,
    }
    struct ucp_ep_params_t {
        field_mask: u64,
        address: *const c_void,
        err_mode: c_uint,
        err_handler: ucp_err_handler_t,
    }
    struct ucp_mem_map_params_t {
        field_mask: u64,
        address: *mut c_void,
        length: usize,
        flags: c_uint,
        prot: c_uint,
        memory_type: c_uint,
    }
    struct ucp_am_handler_param_t {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<ucp_am_recv_callback_t>,
        arg: *mut c_void,
    }
    struct ucp_am_recv_param_t {
        recv_attr: u64,
    }
    struct ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: handle,
        cb: handle,
        datatype: u64,
        user_data: *mut c_void,
        reply_buffer: *mut c_void,
        memory_type: c_uint,
        recv_info: *mut c_void,
        memh: handle,
    }
}

/// A C string that UCP reads or owns.
pub type text = *const c_char;
