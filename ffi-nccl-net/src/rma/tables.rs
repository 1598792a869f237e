//! The exported tables. Each lists the adapters that fit its version's signatures.

use nccl_sys::net::Opaque;
use nccl_sys::rma::{GinV11, GinV12, GinV13, RmaV14, RmaV17};
use nccl_sys::{Logger, SUCCESS, Status};

use super::{adapters, device, early_query, operations, setup};
use crate::NAME;

/// A table: the entries that every version has alike, and those given.
macro_rules! table {
    ($table:ident { $($field:ident: $value:expr),* $(,)? }) => {
        $table {
            name: NAME,
            get_properties: device::get_properties,
            listen: setup::listen,
            dereg_mr_sym: setup::dereg_mr_sym,
            close_coll: setup::close_coll,
            close_listen: setup::close_listen,
            test: operations::test,
            progress: operations::progress,
            query_last_error: operations::query_last_error,
            finalize: setup::finalize,
            $($field: $value),*
        }
    };
}

/// GIN, as NCCL 2.28.9 to 2.29.3 know it.
#[unsafe(no_mangle)]
pub static ncclGinPlugin_v11: GinV11 = table!(GinV11 {
    init: init_v11,
    devices: device::devices::<false>,
    connect: adapters::connect_v11,
    create_context: None,
    reg_mr_sym: adapters::reg_mr_sym_v11,
    reg_mr_sym_dma_buf: adapters::reg_mr_sym_dma_buf_v11,
    destroy_context: None,
    iput: adapters::iput_v11,
    iput_signal: adapters::iput_signal_v11,
});

unsafe extern "C" fn init_v11(context: *mut Opaque, id: u64, logger: Logger) -> Status {
    // SAFETY: all arguments are as NCCL has passed them, and a call that succeeds has had an output.
    unsafe {
        let status = setup::init(context, id, logger);
        if status == SUCCESS {
            early_query::make_harmless(&ncclGinPlugin_v11, context, logger);
        }
        status
    }
}

/// GIN, as NCCL 2.29.7 knows it.
#[unsafe(no_mangle)]
pub static ncclGinPlugin_v12: GinV12 = table!(GinV12 {
    init: setup::init,
    devices: device::devices::<true>,
    connect: adapters::connect_v12,
    create_context: None,
    reg_mr_sym: adapters::reg_mr_sym_v11,
    reg_mr_sym_dma_buf: adapters::reg_mr_sym_dma_buf_v11,
    destroy_context: None,
    iput: adapters::iput_v12,
    iput_signal: adapters::iput_signal_v12,
});

/// GIN, as NCCL 2.30.3 and 2.30.4 know it.
#[unsafe(no_mangle)]
pub static ncclGinPlugin_v13: GinV13 = table!(GinV13 {
    init: setup::init,
    devices: device::devices::<true>,
    connect: adapters::connect_v11,
    create_context: adapters::create_context_v13,
    reg_mr_sym: adapters::reg_mr_sym_v11,
    reg_mr_sym_dma_buf: adapters::reg_mr_sym_dma_buf_v11,
    destroy_context: setup::destroy_context,
    iput: adapters::iput_v13,
    iput_signal: adapters::iput_signal_v13,
    iget: adapters::iget_v13,
    iflush: operations::iflush,
});

/// RMA, as NCCL 2.30.7 and 2.31 know it.
#[unsafe(no_mangle)]
pub static ncclRmaPlugin_v14: RmaV14 = table!(RmaV14 {
    init: setup::init,
    devices: device::devices::<true>,
    connect: adapters::connect_v11,
    create_context: adapters::create_context_v14,
    reg_mr_sym: setup::reg_mr_sym,
    reg_mr_sym_dma_buf: adapters::reg_mr_sym_dma_buf_v14,
    destroy_context: setup::destroy_context,
    iput: adapters::iput_v13,
    iput_signal: adapters::iput_signal_v14,
    iget: adapters::iget_v13,
    iflush: operations::iflush,
});

/// RMA, as NCCL 2.32 knows it.
#[unsafe(no_mangle)]
pub static ncclRmaPlugin_v17: RmaV17 = table!(RmaV17 {
    init: setup::init,
    devices: device::devices::<true>,
    get_rma_properties: device::get_rma_properties,
    connect: adapters::connect_v17,
    create_context: adapters::create_context_v17,
    reg_mr_sym: setup::reg_mr_sym,
    reg_mr_sym_dma_buf: adapters::reg_mr_sym_dma_buf_v14,
    destroy_context: setup::destroy_context,
    iput: adapters::iput_v17,
    iput_signal: adapters::iput_signal_v17,
    iget: adapters::iget_v17,
    iflush: operations::iflush,
});
