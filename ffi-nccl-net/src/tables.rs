//! The exported tables. Each lists the adapters that fit its version's signatures.
//!
//! Those before version 11 fuse no devices: their releases end the job at a refusal, and IP interfaces get one.

use nccl_sys::net::*;

use crate::properties::{devices, get_properties};
use crate::{NAME, adapters, comm, fused, registration, setup};

/// A table: the entries that every version has alike, and those given.
macro_rules! table {
    ($table:ident { $($field:ident: $value:expr),* $(,)? }) => {
        $table {
            name: NAME,
            devices,
            get_properties,
            reg_mr_dma_buf: Some(registration::reg_mr_dma_buf),
            dereg_mr: registration::dereg_mr,
            iflush: comm::iflush,
            test: comm::test,
            close_send: comm::close,
            close_recv: comm::close,
            close_listen: setup::close_listen,
            $($field: $value),*
        }
    };
}

/// The net plugin, as NCCL 2.13 to 2.18 know it.
#[unsafe(no_mangle)]
pub static ncclNetPlugin_v6: NetV6 = table!(NetV6 {
    init: adapters::init_v6,
    listen: adapters::listen_v6,
    connect: adapters::connect_v6,
    accept: adapters::accept_v6,
    reg_mr: adapters::reg_mr_v6,
    isend: adapters::isend_v6,
    irecv: adapters::irecv_v6,
});

/// The net plugin, as NCCL 2.19 knows it.
#[unsafe(no_mangle)]
pub static ncclNetPlugin_v7: NetV7 = table!(NetV7 {
    init: adapters::init_v6,
    listen: adapters::listen_v6,
    connect: adapters::connect_v7,
    accept: setup::accept,
    reg_mr: adapters::reg_mr_v6,
    isend: adapters::isend_v6,
    irecv: adapters::irecv_v6,
    get_device_mr: None,
    irecv_consumed: None,
});

/// The net plugin, as NCCL 2.20 to 2.23 know it.
#[unsafe(no_mangle)]
pub static ncclNetPlugin_v8: NetV8 = table!(NetV8 {
    init: adapters::init_v6,
    listen: adapters::listen_v6,
    connect: adapters::connect_v7,
    accept: setup::accept,
    reg_mr: registration::reg_mr,
    isend: adapters::isend_v6,
    irecv: adapters::irecv_v6,
    get_device_mr: None,
    irecv_consumed: None,
});

/// The net plugin, as NCCL 2.24 and 2.25 know it.
#[unsafe(no_mangle)]
pub static ncclNetPlugin_v9: NetV9 = table!(NetV9 {
    init: adapters::init_v6,
    listen: adapters::listen_v6,
    connect: adapters::connect_v7,
    accept: setup::accept,
    reg_mr: registration::reg_mr,
    isend: adapters::isend_v6,
    irecv: adapters::irecv_v6,
    get_device_mr: None,
    irecv_consumed: None,
    make_v_device: None,
});

/// The net plugin, as NCCL 2.26 and 2.27 know it.
#[unsafe(no_mangle)]
pub static ncclNetPlugin_v10: NetV10 = table!(NetV10 {
    init: adapters::init_v10,
    listen: adapters::listen_v6,
    connect: adapters::connect_v10,
    accept: setup::accept,
    reg_mr: registration::reg_mr,
    isend: comm::isend,
    irecv: comm::irecv,
    get_device_mr: None,
    irecv_consumed: None,
    make_v_device: None,
});

/// The net plugin, as NCCL 2.28 and 2.29 know it.
#[unsafe(no_mangle)]
pub static ncclNetPlugin_v11: NetV11 = table!(NetV11 {
    init: adapters::init_v11,
    listen: setup::listen,
    connect: setup::connect,
    accept: setup::accept,
    reg_mr: registration::reg_mr,
    isend: comm::isend,
    irecv: comm::irecv,
    get_device_mr: None,
    irecv_consumed: None,
    make_v_device: Some(fused::make_v_device),
    finalize: setup::finalize,
    set_net_attr: None,
});

/// The net plugin, as NCCL 2.30 and later know it.
#[unsafe(no_mangle)]
pub static ncclNetPlugin_v12: NetV12 = table!(NetV12 {
    init: setup::init,
    listen: setup::listen,
    connect: setup::connect,
    accept: setup::accept,
    reg_mr: registration::reg_mr,
    isend: comm::isend,
    irecv: comm::irecv,
    get_device_mr: None,
    irecv_consumed: None,
    make_v_device: Some(fused::make_v_device),
    finalize: setup::finalize,
    set_net_attr: None,
});
