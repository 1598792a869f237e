//! Our declarations of NCCL's interfaces, and each table of the built plugin.

use nccl_sys::host::VERSIONS;
use nccl_sys::net::*;
use nccl_sys::rma::*;
use nccl_sys::tuner::*;
use putlane_tests::capi::run_c;
use putlane_tests::conformance::End;
use putlane_tests::paths::{plugin_path, root};
use putlane_tests::plugin::{Comm, load, transfer};
use putlane_tests::process::{Setup, isolated};

macro_rules! layouts {
    ($($ours:ident as $theirs:ident, $size:literal: $($field:ident = $offset:literal)*;)*) => {$(
        assert_eq!(size_of::<$ours>(), $size, stringify!($theirs));
        $(assert_eq!(std::mem::offset_of!($ours, $field), $offset, stringify!($theirs.$field));)*
    )*};
}

/// The numbers are `sizeof` and `offsetof` on x86-64, printed by a program built on NCCL 2.30.7's headers.
#[test]
fn layouts_are_nccls() {
    layouts! {
        PropertiesV6 as ncclNetProperties_v6_t, 48:
            name=0 pci_path=8 guid=16 ptr_support=24 speed=28 port=32 latency=36 max_comms=40 max_recvs=44;
        PropertiesV7 as ncclNetProperties_v7_t, 56:
            name=0 pci_path=8 guid=16 ptr_support=24 speed=28 port=32 latency=36 max_comms=40 max_recvs=44
            net_device_type=48 net_device_version=52;
        PropertiesV8 as ncclNetProperties_v8_t, 64:
            name=0 pci_path=8 guid=16 ptr_support=24 reg_is_global=28 speed=32 port=36 latency=40 max_comms=44
            max_recvs=48 net_device_type=52 net_device_version=56;
        PropertiesV9 as ncclNetProperties_v9_t, 104:
            name=0 pci_path=8 guid=16 ptr_support=24 reg_is_global=28 force_flush=32 speed=36 port=40
            latency=44 max_comms=48 max_recvs=52 net_device_type=56 net_device_version=60 ndevs=64 devs=68
            max_p2p_bytes=88 max_coll_bytes=96;
        PropertiesV9 as ncclNetProperties_v10_t, 104:
            name=0 pci_path=8 guid=16 ptr_support=24 reg_is_global=28 force_flush=32 speed=36 port=40
            latency=44 max_comms=48 max_recvs=52 net_device_type=56 net_device_version=60 ndevs=64 devs=68
            max_p2p_bytes=88 max_coll_bytes=96;
        PropertiesV11 as ncclNetProperties_v11_t, 112:
            name=0 pci_path=8 guid=16 ptr_support=24 reg_is_global=28 force_flush=32 speed=36 port=40
            latency=44 max_comms=48 max_recvs=52 net_device_type=56 net_device_version=60 ndevs=64 devs=68
            max_p2p_bytes=88 max_coll_bytes=96 max_multi_request_size=104;
        PropertiesV12 as ncclNetProperties_v12_t, 128:
            name=0 pci_path=8 guid=16 ptr_support=24 reg_is_global=28 force_flush=32 speed=36 port=40
            latency=44 max_comms=48 max_recvs=52 net_device_type=56 net_device_version=60 ndevs=64 devs=68
            max_p2p_bytes=104 max_coll_bytes=112 max_multi_request_size=120 rail_id=124 plane_id=126;
        NetV6 as ncclNet_v6_t, 136:
            name=0 init=8 devices=16 get_properties=24 listen=32 connect=40 accept=48 reg_mr=56
            reg_mr_dma_buf=64 dereg_mr=72 isend=80 irecv=88 iflush=96 test=104 close_send=112 close_recv=120
            close_listen=128;
        NetV7 as ncclNet_v7_t, 152:
            name=0 init=8 devices=16 get_properties=24 listen=32 connect=40 accept=48 reg_mr=56
            reg_mr_dma_buf=64 dereg_mr=72 isend=80 irecv=88 iflush=96 test=104 close_send=112 close_recv=120
            close_listen=128 get_device_mr=136 irecv_consumed=144;
        NetV8 as ncclNet_v8_t, 152:
            name=0 init=8 devices=16 get_properties=24 listen=32 connect=40 accept=48 reg_mr=56
            reg_mr_dma_buf=64 dereg_mr=72 isend=80 irecv=88 iflush=96 test=104 close_send=112 close_recv=120
            close_listen=128 get_device_mr=136 irecv_consumed=144;
        NetV9 as ncclNet_v9_t, 160:
            name=0 init=8 devices=16 get_properties=24 listen=32 connect=40 accept=48 reg_mr=56
            reg_mr_dma_buf=64 dereg_mr=72 isend=80 irecv=88 iflush=96 test=104 close_send=112 close_recv=120
            close_listen=128 get_device_mr=136 irecv_consumed=144 make_v_device=152;
        NetV10 as ncclNet_v10_t, 160:
            name=0 init=8 devices=16 get_properties=24 listen=32 connect=40 accept=48 reg_mr=56
            reg_mr_dma_buf=64 dereg_mr=72 isend=80 irecv=88 iflush=96 test=104 close_send=112 close_recv=120
            close_listen=128 get_device_mr=136 irecv_consumed=144 make_v_device=152;
        NetV11 as ncclNet_v11_t, 176:
            name=0 init=8 devices=16 get_properties=24 listen=32 connect=40 accept=48 reg_mr=56
            reg_mr_dma_buf=64 dereg_mr=72 isend=80 irecv=88 iflush=96 test=104 close_send=112 close_recv=120
            close_listen=128 get_device_mr=136 irecv_consumed=144 make_v_device=152 finalize=160
            set_net_attr=168;
        NetV12 as ncclNet_v12_t, 176:
            name=0 init=8 devices=16 get_properties=24 listen=32 connect=40 accept=48 reg_mr=56
            reg_mr_dma_buf=64 dereg_mr=72 isend=80 irecv=88 iflush=96 test=104 close_send=112 close_recv=120
            close_listen=128 get_device_mr=136 irecv_consumed=144 make_v_device=152 finalize=160
            set_net_attr=168;
        TunerV3 as ncclTuner_v3_t, 32:
            name=0 init=8 get_coll_info=16 destroy=24;
        TunerV4 as ncclTuner_v4_t, 32:
            name=0 init=8 get_coll_info=16 destroy=24;
        TunerV5 as ncclTuner_v5_t, 32:
            name=0 init=8 get_coll_info=16 finalize=24;
    }
}

/// The numbers are `sizeof` and `offsetof` on x86-64, from the headers of NCCL 2.29.7 for versions 11 and 12, and of
/// 2.30.7 for 13 and 14. Version 17's follow the order of the fields in its header, at NCCL's commit 6b031bc.
#[test]
fn the_layouts_of_gin_and_rma_are_nccls() {
    layouts! {
        GinV11 as ncclGin_v11_t, 152:
            name=0 init=8 devices=16 get_properties=24 listen=32 connect=40 create_context=48 reg_mr_sym=56
            reg_mr_sym_dma_buf=64 dereg_mr_sym=72 destroy_context=80 close_coll=88 close_listen=96 iput=104
            iput_signal=112 test=120 progress=128 query_last_error=136 finalize=144;
        GinV12 as ncclGin_v12_t, 152:
            name=0 init=8 devices=16 get_properties=24 listen=32 connect=40 create_context=48 reg_mr_sym=56
            reg_mr_sym_dma_buf=64 dereg_mr_sym=72 destroy_context=80 close_coll=88 close_listen=96 iput=104
            iput_signal=112 test=120 progress=128 query_last_error=136 finalize=144;
        ConfigV13 as ncclGinConfig_v13_t, 20:
            signals=0 counters=4 contexts=8 queue_depth=12 traffic_class=16;
        GinV13 as ncclGin_v13_t, 168:
            name=0 init=8 devices=16 get_properties=24 listen=32 connect=40 create_context=48 reg_mr_sym=56
            reg_mr_sym_dma_buf=64 dereg_mr_sym=72 destroy_context=80 close_coll=88 close_listen=96 iput=104
            iput_signal=112 iget=120 iflush=128 test=136 progress=144 query_last_error=152 finalize=160;
        ConfigV14 as ncclRmaConfig_v14_t, 12:
            contexts=0 traffic_class=4 rank_stride=8;
        RmaV14 as ncclRma_v14_t, 168:
            name=0 init=8 devices=16 get_properties=24 listen=32 connect=40 create_context=48 reg_mr_sym=56
            reg_mr_sym_dma_buf=64 dereg_mr_sym=72 destroy_context=80 close_coll=88 close_listen=96 iput=104
            iput_signal=112 iget=120 iflush=128 test=136 progress=144 query_last_error=152 finalize=160;
        ConfigV17 as ncclRmaConfig_v17_t, 24:
            contexts=0 traffic_class=4 peers=8 peer_count=16;
        RmaV17 as ncclRma_v17_t, 176:
            name=0 init=8 devices=16 get_rma_properties=24 get_properties=32 listen=40 connect=48
            create_context=56 reg_mr_sym=64 reg_mr_sym_dma_buf=72 dereg_mr_sym=80 destroy_context=88
            close_coll=96 close_listen=104 iput=112 iput_signal=120 iget=128 iflush=136 test=144 progress=152
            query_last_error=160 finalize=168;
    }
}

#[test]
fn each_table_moves_data() {
    let report = isolated(&Setup::default(), || {
        for version in VERSIONS {
            let mut plugin = load(version);
            plugin.init(None).unwrap();
            assert_eq!((plugin.name().as_str(), plugin.devices()), ("putlane", Ok(1)));
            let properties = plugin.properties(0).unwrap();
            assert_eq!((properties.name.as_str(), properties.has_pci_path), ("lo", false));
            assert_eq!((properties.speed, properties.max_recvs), (400_000, 8), "version {version}");
            let (mut sender, mut receiver) = Comm::pair(&plugin);
            let (from, to) = (sender.buffer(300_000), receiver.buffer(400_000));
            transfer(&mut sender, from, &mut receiver, to, version as usize);
            // SAFETY: the comm is open and the buffer registered.
            assert_eq!(unsafe { plugin.flush(receiver.raw, receiver.part(to)) }, Ok(None));
            drop((sender, receiver));
            plugin.finalize().unwrap();
        }
    });
    assert_eq!(report.sent_on("shm"), 7 * 300_000);
}

#[test]
fn a_c_program_links_the_plugin_through_its_header() {
    let source = r#"
        #include <putlane/nccl_net.h>
        #include <stdio.h>
        int main(void) {
            void *context;
            int devices = 0;
            if (ncclNetPlugin_v12.init(&context, 0, NULL, NULL, NULL) || ncclNetPlugin_v12.devices(&devices)) return 1;
            printf("%s has %d", ncclNetPlugin_v12.name, devices);
            return ncclNetPlugin_v12.finalize(context);
        }"#;
    let (include, library) = (root().join("build/tree/include"), plugin_path());
    let flags =
        ["-I", include.to_str().unwrap(), library.to_str().unwrap(), "-Xlinker", "-rpath", "-Xlinker"];
    assert_eq!(
        run_c(source, &[&flags[..], &[library.parent().unwrap().to_str().unwrap()]].concat()),
        "putlane has 1"
    );
}
