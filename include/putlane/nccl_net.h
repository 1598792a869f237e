#pragma once

/* Generated from putlane's source by `make generated`. For the host's own types, its header is the authority. */

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

/**
 * The operations that NCCL keeps open on one queue to one peer, at most.
 */
#define putlane_QUEUE_DEPTH (32 * putlane_MAX_RECVS)

/**
 * A C string that lives as long as the library.
 */
typedef const char *putlane_Name;

/**
 * `ncclResult_t`.
 */
typedef int putlane_Status;

/**
 * A context, listener, connection, memory handle or request; also any pointer that we never follow.
 */
typedef void *putlane_Opaque;

/**
 * `ncclDebugLogger_t`: level, subsystems, file, line, and a `printf` format.
 */
typedef void (*putlane_Logger)(int, unsigned long, const char*, int, const char*, ...);

typedef putlane_Status (*putlane_RmaInit)(putlane_Opaque*, uint64_t, putlane_Logger);

typedef putlane_Status (*putlane_Devices)(int*);

typedef struct putlane_PropertiesV11 {
  putlane_Name name;
  putlane_Name pci_path;
  uint64_t guid;
  int ptr_support;
  int reg_is_global;
  int force_flush;
  int speed;
  int port;
  float latency;
  int max_comms;
  int max_recvs;
  int net_device_type;
  int net_device_version;
  int ndevs;
  int devs[4];
  size_t max_p2p_bytes;
  size_t max_coll_bytes;
  int max_multi_request_size;
} putlane_PropertiesV11;

typedef putlane_Status (*putlane_ListenV11)(putlane_Opaque, int, putlane_Opaque, putlane_Opaque*);

typedef putlane_Status (*putlane_JoinV11)(putlane_Opaque,
                                          putlane_Opaque*,
                                          int,
                                          int,
                                          putlane_Opaque,
                                          putlane_Opaque*);

/**
 * An optional entry that putlane leaves NULL.
 */
typedef void (*putlane_Absent)(void);

typedef putlane_Status (*putlane_RegMrSymV11)(putlane_Opaque,
                                              putlane_Opaque,
                                              size_t,
                                              int,
                                              uint64_t,
                                              putlane_Opaque*,
                                              putlane_Opaque*);

typedef putlane_Status (*putlane_RegMrSymDmaBufV11)(putlane_Opaque,
                                                    putlane_Opaque,
                                                    size_t,
                                                    int,
                                                    uint64_t,
                                                    int,
                                                    uint64_t,
                                                    putlane_Opaque*,
                                                    putlane_Opaque*);

typedef putlane_Status (*putlane_DeregMr)(putlane_Opaque, putlane_Opaque);

typedef putlane_Status (*putlane_Close)(putlane_Opaque);

typedef putlane_Status (*putlane_TransferV11)(putlane_Opaque,
                                              uint64_t,
                                              putlane_Opaque,
                                              size_t,
                                              uint64_t,
                                              putlane_Opaque,
                                              uint32_t,
                                              putlane_Opaque*);

typedef putlane_Status (*putlane_PutSignalV11)(putlane_Opaque,
                                               uint64_t,
                                               putlane_Opaque,
                                               size_t,
                                               uint64_t,
                                               putlane_Opaque,
                                               uint32_t,
                                               uint64_t,
                                               putlane_Opaque,
                                               uint64_t,
                                               uint32_t,
                                               putlane_Opaque*);

typedef putlane_Status (*putlane_RmaTest)(putlane_Opaque, putlane_Opaque, int*);

typedef putlane_Status (*putlane_Progress)(putlane_Opaque);

typedef putlane_Status (*putlane_QueryLastError)(putlane_Opaque, bool*);

/**
 * NCCL keeps the contexts of versions 11 and 12 to itself.
 */
typedef struct putlane_GinV11 {
  putlane_Name name;
  putlane_RmaInit init;
  putlane_Devices devices;
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV11*);
  putlane_ListenV11 listen;
  putlane_JoinV11 connect;
  putlane_Absent create_context;
  putlane_RegMrSymV11 reg_mr_sym;
  putlane_RegMrSymDmaBufV11 reg_mr_sym_dma_buf;
  putlane_DeregMr dereg_mr_sym;
  putlane_Absent destroy_context;
  putlane_Close close_coll;
  putlane_Close close_listen;
  putlane_TransferV11 iput;
  putlane_PutSignalV11 iput_signal;
  putlane_RmaTest test;
  putlane_Progress progress;
  putlane_QueryLastError query_last_error;
  putlane_Close finalize;
} putlane_GinV11;

typedef putlane_Status (*putlane_JoinV12)(putlane_Opaque,
                                          putlane_Opaque*,
                                          int,
                                          int,
                                          int,
                                          int,
                                          putlane_Opaque,
                                          putlane_Opaque*);

typedef putlane_Status (*putlane_TransferV12)(putlane_Opaque,
                                              uint64_t,
                                              putlane_Opaque,
                                              size_t,
                                              uint64_t,
                                              putlane_Opaque,
                                              uint32_t,
                                              int,
                                              putlane_Opaque*);

typedef putlane_Status (*putlane_PutSignalV12)(putlane_Opaque,
                                               uint64_t,
                                               putlane_Opaque,
                                               size_t,
                                               uint64_t,
                                               putlane_Opaque,
                                               uint32_t,
                                               uint64_t,
                                               putlane_Opaque,
                                               uint64_t,
                                               uint32_t,
                                               int,
                                               putlane_Opaque*);

/**
 * It adds several queues to each peer.
 */
typedef struct putlane_GinV12 {
  putlane_Name name;
  putlane_RmaInit init;
  putlane_Devices devices;
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV11*);
  putlane_ListenV11 listen;
  putlane_JoinV12 connect;
  putlane_Absent create_context;
  putlane_RegMrSymV11 reg_mr_sym;
  putlane_RegMrSymDmaBufV11 reg_mr_sym_dma_buf;
  putlane_DeregMr dereg_mr_sym;
  putlane_Absent destroy_context;
  putlane_Close close_coll;
  putlane_Close close_listen;
  putlane_TransferV12 iput;
  putlane_PutSignalV12 iput_signal;
  putlane_RmaTest test;
  putlane_Progress progress;
  putlane_QueryLastError query_last_error;
  putlane_Close finalize;
} putlane_GinV12;

typedef struct putlane_PropertiesV12 {
  putlane_Name name;
  putlane_Name pci_path;
  uint64_t guid;
  int ptr_support;
  int reg_is_global;
  int force_flush;
  int speed;
  int port;
  float latency;
  int max_comms;
  int max_recvs;
  int net_device_type;
  int net_device_version;
  int ndevs;
  int devs[8];
  size_t max_p2p_bytes;
  size_t max_coll_bytes;
  int max_multi_request_size;
  int16_t rail_id;
  int16_t plane_id;
} putlane_PropertiesV12;

typedef struct putlane_ConfigV13 {
  int signals;
  int counters;
  int contexts;
  int queue_depth;
  int traffic_class;
} putlane_ConfigV13;

typedef putlane_Status (*putlane_CreateContextV13)(putlane_Opaque,
                                                   struct putlane_ConfigV13*,
                                                   putlane_Opaque*,
                                                   putlane_Opaque*);

typedef putlane_Status (*putlane_TransferV13)(putlane_Opaque,
                                              int,
                                              uint64_t,
                                              putlane_Opaque,
                                              size_t,
                                              uint64_t,
                                              putlane_Opaque,
                                              uint32_t,
                                              putlane_Opaque*);

typedef putlane_Status (*putlane_PutSignalV13)(putlane_Opaque,
                                               int,
                                               uint64_t,
                                               putlane_Opaque,
                                               size_t,
                                               uint64_t,
                                               putlane_Opaque,
                                               uint32_t,
                                               uint64_t,
                                               putlane_Opaque,
                                               uint64_t,
                                               uint32_t,
                                               putlane_Opaque*);

typedef putlane_Status (*putlane_RmaFlush)(putlane_Opaque, int, putlane_Opaque, uint32_t, putlane_Opaque*);

/**
 * It adds contexts and gets.
 */
typedef struct putlane_GinV13 {
  putlane_Name name;
  putlane_RmaInit init;
  putlane_Devices devices;
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV12*);
  putlane_ListenV11 listen;
  putlane_JoinV11 connect;
  putlane_CreateContextV13 create_context;
  putlane_RegMrSymV11 reg_mr_sym;
  putlane_RegMrSymDmaBufV11 reg_mr_sym_dma_buf;
  putlane_DeregMr dereg_mr_sym;
  putlane_Close destroy_context;
  putlane_Close close_coll;
  putlane_Close close_listen;
  putlane_TransferV13 iput;
  putlane_PutSignalV13 iput_signal;
  putlane_TransferV13 iget;
  putlane_RmaFlush iflush;
  putlane_RmaTest test;
  putlane_Progress progress;
  putlane_QueryLastError query_last_error;
  putlane_Close finalize;
} putlane_GinV13;

typedef struct putlane_ConfigV14 {
  int contexts;
  int traffic_class;
  int rank_stride;
} putlane_ConfigV14;

typedef putlane_Status (*putlane_CreateContextV14)(putlane_Opaque, struct putlane_ConfigV14*, putlane_Opaque*);

typedef putlane_Status (*putlane_RegMrSymV14)(putlane_Opaque,
                                              putlane_Opaque,
                                              size_t,
                                              int,
                                              uint64_t,
                                              putlane_Opaque*);

typedef putlane_Status (*putlane_RegMrSymDmaBufV14)(putlane_Opaque,
                                                    putlane_Opaque,
                                                    size_t,
                                                    int,
                                                    uint64_t,
                                                    int,
                                                    uint64_t,
                                                    putlane_Opaque*);

typedef putlane_Status (*putlane_PutSignalV14)(putlane_Opaque,
                                               int,
                                               uint64_t,
                                               putlane_Opaque,
                                               size_t,
                                               uint64_t,
                                               putlane_Opaque,
                                               uint32_t,
                                               uint64_t,
                                               putlane_Opaque,
                                               uint64_t,
                                               uint32_t,
                                               bool,
                                               putlane_Opaque*);

/**
 * It adds weak signals, which need only follow their own data.
 */
typedef struct putlane_RmaV14 {
  putlane_Name name;
  putlane_RmaInit init;
  putlane_Devices devices;
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV12*);
  putlane_ListenV11 listen;
  putlane_JoinV11 connect;
  putlane_CreateContextV14 create_context;
  putlane_RegMrSymV14 reg_mr_sym;
  putlane_RegMrSymDmaBufV14 reg_mr_sym_dma_buf;
  putlane_DeregMr dereg_mr_sym;
  putlane_Close destroy_context;
  putlane_Close close_coll;
  putlane_Close close_listen;
  putlane_TransferV13 iput;
  putlane_PutSignalV14 iput_signal;
  putlane_TransferV13 iget;
  putlane_RmaFlush iflush;
  putlane_RmaTest test;
  putlane_Progress progress;
  putlane_QueryLastError query_last_error;
  putlane_Close finalize;
} putlane_RmaV14;

typedef struct putlane_RmaProperties {
  bool flushes_all_puts_on_any_signal;
} putlane_RmaProperties;

typedef putlane_Status (*putlane_JoinV17)(putlane_Opaque,
                                          putlane_Opaque*,
                                          int,
                                          int,
                                          putlane_Opaque,
                                          putlane_Opaque*,
                                          uint32_t*);

typedef struct putlane_ConfigV17 {
  int contexts;
  int traffic_class;
  const int *peers;
  int peer_count;
} putlane_ConfigV17;

typedef putlane_Status (*putlane_CreateContextV17)(putlane_Opaque, struct putlane_ConfigV17*, putlane_Opaque*);

typedef putlane_Status (*putlane_TransferV17)(putlane_Opaque,
                                              int,
                                              uint64_t,
                                              putlane_Opaque,
                                              size_t,
                                              uint64_t,
                                              putlane_Opaque,
                                              uint32_t,
                                              uint32_t,
                                              putlane_Opaque*);

typedef putlane_Status (*putlane_PutSignalV17)(putlane_Opaque,
                                               int,
                                               uint64_t,
                                               putlane_Opaque,
                                               size_t,
                                               uint64_t,
                                               putlane_Opaque,
                                               uint32_t,
                                               uint64_t,
                                               putlane_Opaque,
                                               uint64_t,
                                               uint32_t,
                                               bool,
                                               uint32_t,
                                               putlane_Opaque*);

/**
 * It adds hints, and a flag that aborts `connect`.
 */
typedef struct putlane_RmaV17 {
  putlane_Name name;
  putlane_RmaInit init;
  putlane_Devices devices;
  putlane_Status (*get_rma_properties)(putlane_Opaque, struct putlane_RmaProperties*);
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV12*);
  putlane_ListenV11 listen;
  putlane_JoinV17 connect;
  putlane_CreateContextV17 create_context;
  putlane_RegMrSymV14 reg_mr_sym;
  putlane_RegMrSymDmaBufV14 reg_mr_sym_dma_buf;
  putlane_DeregMr dereg_mr_sym;
  putlane_Close destroy_context;
  putlane_Close close_coll;
  putlane_Close close_listen;
  putlane_TransferV17 iput;
  putlane_PutSignalV17 iput_signal;
  putlane_TransferV17 iget;
  putlane_RmaFlush iflush;
  putlane_RmaTest test;
  putlane_Progress progress;
  putlane_QueryLastError query_last_error;
  putlane_Close finalize;
} putlane_RmaV17;

typedef putlane_Status (*putlane_InitV6)(putlane_Logger);

typedef struct putlane_PropertiesV6 {
  putlane_Name name;
  putlane_Name pci_path;
  uint64_t guid;
  int ptr_support;
  int speed;
  int port;
  float latency;
  int max_comms;
  int max_recvs;
} putlane_PropertiesV6;

typedef putlane_Status (*putlane_ListenV6)(int, putlane_Opaque, putlane_Opaque*);

typedef putlane_Status (*putlane_ConnectV6)(int, putlane_Opaque, putlane_Opaque*);

typedef putlane_Status (*putlane_AcceptV6)(putlane_Opaque, putlane_Opaque*);

typedef putlane_Status (*putlane_RegMrV6)(putlane_Opaque, putlane_Opaque, int, int, putlane_Opaque*);

typedef putlane_Status (*putlane_RegMrDmaBuf)(putlane_Opaque,
                                              putlane_Opaque,
                                              size_t,
                                              int,
                                              uint64_t,
                                              int,
                                              putlane_Opaque*);

typedef putlane_Status (*putlane_IsendV6)(putlane_Opaque,
                                          putlane_Opaque,
                                          int,
                                          int,
                                          putlane_Opaque,
                                          putlane_Opaque*);

typedef putlane_Status (*putlane_IrecvV6)(putlane_Opaque,
                                          int,
                                          putlane_Opaque*,
                                          int*,
                                          int*,
                                          putlane_Opaque*,
                                          putlane_Opaque*);

typedef putlane_Status (*putlane_Iflush)(putlane_Opaque,
                                         int,
                                         putlane_Opaque*,
                                         int*,
                                         putlane_Opaque*,
                                         putlane_Opaque*);

typedef putlane_Status (*putlane_Test)(putlane_Opaque, int*, int*);

typedef struct putlane_NetV6 {
  putlane_Name name;
  putlane_InitV6 init;
  putlane_Devices devices;
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV6*);
  putlane_ListenV6 listen;
  putlane_ConnectV6 connect;
  putlane_AcceptV6 accept;
  putlane_RegMrV6 reg_mr;
  putlane_RegMrDmaBuf reg_mr_dma_buf;
  putlane_DeregMr dereg_mr;
  putlane_IsendV6 isend;
  putlane_IrecvV6 irecv;
  putlane_Iflush iflush;
  putlane_Test test;
  putlane_Close close_send;
  putlane_Close close_recv;
  putlane_Close close_listen;
} putlane_NetV6;

typedef struct putlane_PropertiesV7 {
  putlane_Name name;
  putlane_Name pci_path;
  uint64_t guid;
  int ptr_support;
  int speed;
  int port;
  float latency;
  int max_comms;
  int max_recvs;
  int net_device_type;
  int net_device_version;
} putlane_PropertiesV7;

typedef putlane_Status (*putlane_ConnectV7)(int, putlane_Opaque, putlane_Opaque*, putlane_Opaque);

typedef putlane_Status (*putlane_AcceptV7)(putlane_Opaque, putlane_Opaque*, putlane_Opaque);

typedef struct putlane_NetV7 {
  putlane_Name name;
  putlane_InitV6 init;
  putlane_Devices devices;
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV7*);
  putlane_ListenV6 listen;
  putlane_ConnectV7 connect;
  putlane_AcceptV7 accept;
  putlane_RegMrV6 reg_mr;
  putlane_RegMrDmaBuf reg_mr_dma_buf;
  putlane_DeregMr dereg_mr;
  putlane_IsendV6 isend;
  putlane_IrecvV6 irecv;
  putlane_Iflush iflush;
  putlane_Test test;
  putlane_Close close_send;
  putlane_Close close_recv;
  putlane_Close close_listen;
  putlane_Absent get_device_mr;
  putlane_Absent irecv_consumed;
} putlane_NetV7;

typedef struct putlane_PropertiesV8 {
  putlane_Name name;
  putlane_Name pci_path;
  uint64_t guid;
  int ptr_support;
  int reg_is_global;
  int speed;
  int port;
  float latency;
  int max_comms;
  int max_recvs;
  int net_device_type;
  int net_device_version;
} putlane_PropertiesV8;

typedef putlane_Status (*putlane_RegMrV8)(putlane_Opaque, putlane_Opaque, size_t, int, putlane_Opaque*);

typedef struct putlane_NetV8 {
  putlane_Name name;
  putlane_InitV6 init;
  putlane_Devices devices;
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV8*);
  putlane_ListenV6 listen;
  putlane_ConnectV7 connect;
  putlane_AcceptV7 accept;
  putlane_RegMrV8 reg_mr;
  putlane_RegMrDmaBuf reg_mr_dma_buf;
  putlane_DeregMr dereg_mr;
  putlane_IsendV6 isend;
  putlane_IrecvV6 irecv;
  putlane_Iflush iflush;
  putlane_Test test;
  putlane_Close close_send;
  putlane_Close close_recv;
  putlane_Close close_listen;
  putlane_Absent get_device_mr;
  putlane_Absent irecv_consumed;
} putlane_NetV8;

/**
 * Version 10 has these too.
 */
typedef struct putlane_PropertiesV9 {
  putlane_Name name;
  putlane_Name pci_path;
  uint64_t guid;
  int ptr_support;
  int reg_is_global;
  int force_flush;
  int speed;
  int port;
  float latency;
  int max_comms;
  int max_recvs;
  int net_device_type;
  int net_device_version;
  int ndevs;
  int devs[4];
  size_t max_p2p_bytes;
  size_t max_coll_bytes;
} putlane_PropertiesV9;

typedef putlane_Status (*putlane_IsendV9)(putlane_Opaque,
                                          putlane_Opaque,
                                          size_t,
                                          int,
                                          putlane_Opaque,
                                          putlane_Opaque*);

typedef putlane_Status (*putlane_IrecvV9)(putlane_Opaque,
                                          int,
                                          putlane_Opaque*,
                                          size_t*,
                                          int*,
                                          putlane_Opaque*,
                                          putlane_Opaque*);

typedef struct putlane_NetV9 {
  putlane_Name name;
  putlane_InitV6 init;
  putlane_Devices devices;
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV9*);
  putlane_ListenV6 listen;
  putlane_ConnectV7 connect;
  putlane_AcceptV7 accept;
  putlane_RegMrV8 reg_mr;
  putlane_RegMrDmaBuf reg_mr_dma_buf;
  putlane_DeregMr dereg_mr;
  putlane_IsendV9 isend;
  putlane_IrecvV9 irecv;
  putlane_Iflush iflush;
  putlane_Test test;
  putlane_Close close_send;
  putlane_Close close_recv;
  putlane_Close close_listen;
  putlane_Absent get_device_mr;
  putlane_Absent irecv_consumed;
  putlane_Absent make_v_device;
} putlane_NetV9;

typedef putlane_Status (*putlane_InitV10)(putlane_Logger, putlane_Opaque);

typedef putlane_Status (*putlane_ConnectV10)(int,
                                             putlane_Opaque,
                                             putlane_Opaque,
                                             putlane_Opaque*,
                                             putlane_Opaque);

typedef putlane_Status (*putlane_IsendV10)(putlane_Opaque,
                                           putlane_Opaque,
                                           size_t,
                                           int,
                                           putlane_Opaque,
                                           putlane_Opaque,
                                           putlane_Opaque*);

typedef putlane_Status (*putlane_IrecvV10)(putlane_Opaque,
                                           int,
                                           putlane_Opaque*,
                                           size_t*,
                                           int*,
                                           putlane_Opaque*,
                                           putlane_Opaque,
                                           putlane_Opaque*);

typedef struct putlane_NetV10 {
  putlane_Name name;
  putlane_InitV10 init;
  putlane_Devices devices;
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV9*);
  putlane_ListenV6 listen;
  putlane_ConnectV10 connect;
  putlane_AcceptV7 accept;
  putlane_RegMrV8 reg_mr;
  putlane_RegMrDmaBuf reg_mr_dma_buf;
  putlane_DeregMr dereg_mr;
  putlane_IsendV10 isend;
  putlane_IrecvV10 irecv;
  putlane_Iflush iflush;
  putlane_Test test;
  putlane_Close close_send;
  putlane_Close close_recv;
  putlane_Close close_listen;
  putlane_Absent get_device_mr;
  putlane_Absent irecv_consumed;
  putlane_Absent make_v_device;
} putlane_NetV10;

typedef putlane_Status (*putlane_InitV11)(putlane_Opaque*,
                                          uint64_t,
                                          putlane_Opaque,
                                          putlane_Logger,
                                          putlane_Opaque);

typedef putlane_Status (*putlane_ConnectV11)(putlane_Opaque,
                                             int,
                                             putlane_Opaque,
                                             putlane_Opaque*,
                                             putlane_Opaque);

/**
 * The devices to fuse into one.
 */
typedef struct putlane_VDeviceProps_4 {
  int ndevs;
  int devs[4];
} putlane_VDeviceProps_4;

typedef putlane_Status (*putlane_MakeVDeviceV11)(int*, struct putlane_VDeviceProps_4*);

typedef struct putlane_NetV11 {
  putlane_Name name;
  putlane_InitV11 init;
  putlane_Devices devices;
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV11*);
  putlane_ListenV11 listen;
  putlane_ConnectV11 connect;
  putlane_AcceptV7 accept;
  putlane_RegMrV8 reg_mr;
  putlane_RegMrDmaBuf reg_mr_dma_buf;
  putlane_DeregMr dereg_mr;
  putlane_IsendV10 isend;
  putlane_IrecvV10 irecv;
  putlane_Iflush iflush;
  putlane_Test test;
  putlane_Close close_send;
  putlane_Close close_recv;
  putlane_Close close_listen;
  putlane_Absent get_device_mr;
  putlane_Absent irecv_consumed;
  putlane_MakeVDeviceV11 make_v_device;
  putlane_Close finalize;
  putlane_Absent set_net_attr;
} putlane_NetV11;

/**
 * The devices to fuse into one.
 */
typedef struct putlane_VDeviceProps_8 {
  int ndevs;
  int devs[8];
} putlane_VDeviceProps_8;

typedef putlane_Status (*putlane_MakeVDeviceV12)(int*, struct putlane_VDeviceProps_8*);

typedef struct putlane_NetV12 {
  putlane_Name name;
  putlane_InitV11 init;
  putlane_Devices devices;
  putlane_Status (*get_properties)(int, struct putlane_PropertiesV12*);
  putlane_ListenV11 listen;
  putlane_ConnectV11 connect;
  putlane_AcceptV7 accept;
  putlane_RegMrV8 reg_mr;
  putlane_RegMrDmaBuf reg_mr_dma_buf;
  putlane_DeregMr dereg_mr;
  putlane_IsendV10 isend;
  putlane_IrecvV10 irecv;
  putlane_Iflush iflush;
  putlane_Test test;
  putlane_Close close_send;
  putlane_Close close_recv;
  putlane_Close close_listen;
  putlane_Absent get_device_mr;
  putlane_Absent irecv_consumed;
  putlane_MakeVDeviceV12 make_v_device;
  putlane_Close finalize;
  putlane_Absent set_net_attr;
} putlane_NetV12;

/**
 * Ranks, nodes, the logger, and the context to fill in.
 */
typedef putlane_Status (*putlane_TunerInitV3)(size_t, size_t, putlane_Logger, putlane_Opaque*);

/**
 * Context, collective, bytes, operations in the group, the cost table with its two sizes, and channels to use.
 */
typedef putlane_Status (*putlane_GetCollInfoV3)(putlane_Opaque, int, size_t, int, float*, int, int, int*);

typedef struct putlane_TunerV3 {
  putlane_Name name;
  putlane_TunerInitV3 init;
  putlane_GetCollInfoV3 get_coll_info;
  putlane_Close destroy;
} putlane_TunerV3;

/**
 * As version 3, with whether the buffers are registered before the channels.
 */
typedef putlane_Status (*putlane_GetCollInfoV4)(putlane_Opaque, int, size_t, int, float*, int, int, int, int*);

typedef struct putlane_TunerV4 {
  putlane_Name name;
  putlane_TunerInitV3 init;
  putlane_GetCollInfoV4 get_coll_info;
  putlane_Close destroy;
} putlane_TunerV4;

/**
 * The context to fill in, the communicator's id, ranks, nodes, the logger, and two structures that we leave alone.
 */
typedef putlane_Status (*putlane_TunerInitV5)(putlane_Opaque*,
                                              uint64_t,
                                              size_t,
                                              size_t,
                                              putlane_Logger,
                                              putlane_Opaque,
                                              putlane_Opaque);

typedef struct putlane_TunerV5 {
  putlane_Name name;
  putlane_TunerInitV5 init;
  putlane_GetCollInfoV4 get_coll_info;
  putlane_Close finalize;
} putlane_TunerV5;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * GIN, as NCCL 2.28.9 to 2.29.3 know it.
 */
extern const struct putlane_GinV11 ncclGinPlugin_v11;

/**
 * GIN, as NCCL 2.29.7 knows it.
 */
extern const struct putlane_GinV12 ncclGinPlugin_v12;

/**
 * GIN, as NCCL 2.30.3 and 2.30.4 know it.
 */
extern const struct putlane_GinV13 ncclGinPlugin_v13;

/**
 * RMA, as NCCL 2.30.7 and 2.31 know it.
 */
extern const struct putlane_RmaV14 ncclRmaPlugin_v14;

/**
 * RMA, as NCCL 2.32 knows it.
 */
extern const struct putlane_RmaV17 ncclRmaPlugin_v17;

/**
 * The net plugin, as NCCL 2.13 to 2.18 know it.
 */
extern const struct putlane_NetV6 ncclNetPlugin_v6;

/**
 * The net plugin, as NCCL 2.19 knows it.
 */
extern const struct putlane_NetV7 ncclNetPlugin_v7;

/**
 * The net plugin, as NCCL 2.20 to 2.23 know it.
 */
extern const struct putlane_NetV8 ncclNetPlugin_v8;

/**
 * The net plugin, as NCCL 2.24 and 2.25 know it.
 */
extern const struct putlane_NetV9 ncclNetPlugin_v9;

/**
 * The net plugin, as NCCL 2.26 and 2.27 know it.
 */
extern const struct putlane_NetV10 ncclNetPlugin_v10;

/**
 * The net plugin, as NCCL 2.28 and 2.29 know it.
 */
extern const struct putlane_NetV11 ncclNetPlugin_v11;

/**
 * The net plugin, as NCCL 2.30 and later know it.
 */
extern const struct putlane_NetV12 ncclNetPlugin_v12;

/**
 * The tuner, as NCCL 2.22 and 2.23 know it.
 */
extern const struct putlane_TunerV3 ncclTunerPlugin_v3;

/**
 * The tuner, as NCCL 2.24 to 2.27 know it.
 */
extern const struct putlane_TunerV4 ncclTunerPlugin_v4;

/**
 * The tuner, as NCCL 2.28 and later know it.
 */
extern const struct putlane_TunerV5 ncclTunerPlugin_v5;

extern int on_exit(void (*handler)(int, void*), void *argument);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
