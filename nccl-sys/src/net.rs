//! The net plugin's tables, versions 6 to 12. Fields keep NCCL's order, under Rust's spelling.

use std::ffi::{c_char, c_int, c_void};

use crate::{Logger, Status};

/// The size of the handle that `listen` fills and `connect` reads.
pub const HANDLE_BYTES: usize = 128;
pub const PTR_HOST: c_int = 1;
pub const PTR_CUDA: c_int = 2;
/// What NCCL presets a request to when it can do without the receive's completion.
pub const OPTIONAL_RECV_COMPLETION: usize = 1;

/// A context, listener, connection, memory handle or request; also any pointer that we never follow.
pub type Opaque = *mut c_void;

pub type InitV6 = unsafe extern "C" fn(Logger) -> Status;
pub type InitV10 = unsafe extern "C" fn(Logger, Opaque) -> Status;
pub type InitV11 = unsafe extern "C" fn(*mut Opaque, u64, Opaque, Logger, Opaque) -> Status;
pub type Devices = unsafe extern "C" fn(*mut c_int) -> Status;
pub type ListenV6 = unsafe extern "C" fn(c_int, Opaque, *mut Opaque) -> Status;
pub type ListenV11 = unsafe extern "C" fn(Opaque, c_int, Opaque, *mut Opaque) -> Status;
pub type ConnectV6 = unsafe extern "C" fn(c_int, Opaque, *mut Opaque) -> Status;
pub type ConnectV7 = unsafe extern "C" fn(c_int, Opaque, *mut Opaque, Opaque) -> Status;
pub type ConnectV10 = unsafe extern "C" fn(c_int, Opaque, Opaque, *mut Opaque, Opaque) -> Status;
pub type ConnectV11 = unsafe extern "C" fn(Opaque, c_int, Opaque, *mut Opaque, Opaque) -> Status;
pub type AcceptV6 = unsafe extern "C" fn(Opaque, *mut Opaque) -> Status;
pub type AcceptV7 = unsafe extern "C" fn(Opaque, *mut Opaque, Opaque) -> Status;
pub type RegMrV6 = unsafe extern "C" fn(Opaque, Opaque, c_int, c_int, *mut Opaque) -> Status;
pub type RegMrV8 = unsafe extern "C" fn(Opaque, Opaque, usize, c_int, *mut Opaque) -> Status;
pub type RegMrDmaBuf =
    Option<unsafe extern "C" fn(Opaque, Opaque, usize, c_int, u64, c_int, *mut Opaque) -> Status>;
pub type MakeVDeviceV11 = Option<unsafe extern "C" fn(*mut c_int, *mut VDeviceProps<4>) -> Status>;
pub type MakeVDeviceV12 = Option<unsafe extern "C" fn(*mut c_int, *mut VDeviceProps<8>) -> Status>;
pub type DeregMr = unsafe extern "C" fn(Opaque, Opaque) -> Status;
pub type IsendV6 = unsafe extern "C" fn(Opaque, Opaque, c_int, c_int, Opaque, *mut Opaque) -> Status;
pub type IsendV9 = unsafe extern "C" fn(Opaque, Opaque, usize, c_int, Opaque, *mut Opaque) -> Status;
pub type IsendV10 = unsafe extern "C" fn(Opaque, Opaque, usize, c_int, Opaque, Opaque, *mut Opaque) -> Status;
pub type IrecvV6 = unsafe extern "C" fn(
    Opaque,
    c_int,
    *mut Opaque,
    *mut c_int,
    *mut c_int,
    *mut Opaque,
    *mut Opaque,
) -> Status;
pub type IrecvV9 = unsafe extern "C" fn(
    Opaque,
    c_int,
    *mut Opaque,
    *mut usize,
    *mut c_int,
    *mut Opaque,
    *mut Opaque,
) -> Status;
pub type IrecvV10 = unsafe extern "C" fn(
    Opaque,
    c_int,
    *mut Opaque,
    *mut usize,
    *mut c_int,
    *mut Opaque,
    Opaque,
    *mut Opaque,
) -> Status;
pub type Iflush =
    unsafe extern "C" fn(Opaque, c_int, *mut Opaque, *mut c_int, *mut Opaque, *mut Opaque) -> Status;
pub type Test = unsafe extern "C" fn(Opaque, *mut c_int, *mut c_int) -> Status;
pub type Close = unsafe extern "C" fn(Opaque) -> Status;
/// An optional entry that putlane leaves NULL.
pub type Absent = Option<unsafe extern "C" fn()>;

/// A C string that lives as long as the library.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Name(pub *const c_char);

// SAFETY: the string is never written.
unsafe impl Sync for Name {}

/// The devices to fuse into one.
#[repr(C)]
pub struct VDeviceProps<const MOST: usize> {
    pub ndevs: c_int,
    pub devs: [c_int; MOST],
}

/// What a communicator asks of its network. A negative class is none.
#[repr(C)]
pub struct CommConfig {
    pub traffic_class: c_int,
}

#[repr(C)]
pub struct PropertiesV6 {
    pub name: Name,
    pub pci_path: Name,
    pub guid: u64,
    pub ptr_support: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
}

#[repr(C)]
pub struct PropertiesV7 {
    pub name: Name,
    pub pci_path: Name,
    pub guid: u64,
    pub ptr_support: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
}

#[repr(C)]
pub struct PropertiesV8 {
    pub name: Name,
    pub pci_path: Name,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
}

/// Version 10 has these too.
#[repr(C)]
pub struct PropertiesV9 {
    pub name: Name,
    pub pci_path: Name,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub force_flush: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    pub ndevs: c_int,
    pub devs: [c_int; 4],
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
}

#[repr(C)]
pub struct PropertiesV11 {
    pub name: Name,
    pub pci_path: Name,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub force_flush: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    pub ndevs: c_int,
    pub devs: [c_int; 4],
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
    pub max_multi_request_size: c_int,
}

#[repr(C)]
pub struct PropertiesV12 {
    pub name: Name,
    pub pci_path: Name,
    pub guid: u64,
    pub ptr_support: c_int,
    pub reg_is_global: c_int,
    pub force_flush: c_int,
    pub speed: c_int,
    pub port: c_int,
    pub latency: f32,
    pub max_comms: c_int,
    pub max_recvs: c_int,
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    pub ndevs: c_int,
    pub devs: [c_int; 8],
    pub max_p2p_bytes: usize,
    pub max_coll_bytes: usize,
    pub max_multi_request_size: c_int,
    pub rail_id: i16,
    pub plane_id: i16,
}

#[repr(C)]
pub struct NetV6 {
    pub name: Name,
    pub init: InitV6,
    pub devices: Devices,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV6) -> Status,
    pub listen: ListenV6,
    pub connect: ConnectV6,
    pub accept: AcceptV6,
    pub reg_mr: RegMrV6,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV6,
    pub irecv: IrecvV6,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
}

#[repr(C)]
pub struct NetV7 {
    pub name: Name,
    pub init: InitV6,
    pub devices: Devices,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV7) -> Status,
    pub listen: ListenV6,
    pub connect: ConnectV7,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV6,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV6,
    pub irecv: IrecvV6,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: Absent,
    pub irecv_consumed: Absent,
}

#[repr(C)]
pub struct NetV8 {
    pub name: Name,
    pub init: InitV6,
    pub devices: Devices,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV8) -> Status,
    pub listen: ListenV6,
    pub connect: ConnectV7,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV6,
    pub irecv: IrecvV6,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: Absent,
    pub irecv_consumed: Absent,
}

#[repr(C)]
pub struct NetV9 {
    pub name: Name,
    pub init: InitV6,
    pub devices: Devices,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV9) -> Status,
    pub listen: ListenV6,
    pub connect: ConnectV7,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV9,
    pub irecv: IrecvV9,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: Absent,
    pub irecv_consumed: Absent,
    pub make_v_device: Absent,
}

#[repr(C)]
pub struct NetV10 {
    pub name: Name,
    pub init: InitV10,
    pub devices: Devices,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV9) -> Status,
    pub listen: ListenV6,
    pub connect: ConnectV10,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV10,
    pub irecv: IrecvV10,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: Absent,
    pub irecv_consumed: Absent,
    pub make_v_device: Absent,
}

#[repr(C)]
pub struct NetV11 {
    pub name: Name,
    pub init: InitV11,
    pub devices: Devices,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV11) -> Status,
    pub listen: ListenV11,
    pub connect: ConnectV11,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV10,
    pub irecv: IrecvV10,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: Absent,
    pub irecv_consumed: Absent,
    pub make_v_device: MakeVDeviceV11,
    pub finalize: Close,
    pub set_net_attr: Absent,
}

#[repr(C)]
pub struct NetV12 {
    pub name: Name,
    pub init: InitV11,
    pub devices: Devices,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV12) -> Status,
    pub listen: ListenV11,
    pub connect: ConnectV11,
    pub accept: AcceptV7,
    pub reg_mr: RegMrV8,
    pub reg_mr_dma_buf: RegMrDmaBuf,
    pub dereg_mr: DeregMr,
    pub isend: IsendV10,
    pub irecv: IrecvV10,
    pub iflush: Iflush,
    pub test: Test,
    pub close_send: Close,
    pub close_recv: Close,
    pub close_listen: Close,
    pub get_device_mr: Absent,
    pub irecv_consumed: Absent,
    pub make_v_device: MakeVDeviceV12,
    pub finalize: Close,
    pub set_net_attr: Absent,
}
