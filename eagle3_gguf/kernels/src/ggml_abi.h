// The little of ggml's binary interface that the backend needs, declared here so that it builds and links
// without ggml. The tests compare every size, offset and constant with the pinned release's headers.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    GG_BACKEND_API_VERSION = 3,
    GG_BACKEND_DEVICE_TYPE_ACCEL = 3,
    GG_BACKEND_BUFFER_USAGE_WEIGHTS = 1,
    GG_HINT_SRC0_IS_HADAMARD = 1,
    GG_STATUS_ALLOC_FAILED = -2,
    GG_TENSOR_FLAG_OUTPUT = 2,
    GG_TENSOR_FLAG_COMPUTE = 16,
    GG_N_TASKS_MAX = -1,
    GG_MAX_SRC = 10,

    GG_TYPE_F32 = 0,
    GG_TYPE_F16 = 1,
    GG_TYPE_Q4_0 = 2,
    GG_TYPE_Q4_1 = 3,
    GG_TYPE_Q5_0 = 6,
    GG_TYPE_Q5_1 = 7,
    GG_TYPE_Q8_0 = 8,
    GG_TYPE_Q2_K = 10,
    GG_TYPE_Q3_K = 11,
    GG_TYPE_Q4_K = 12,
    GG_TYPE_Q5_K = 13,
    GG_TYPE_Q6_K = 14,
    GG_TYPE_IQ2_XXS = 16,
    GG_TYPE_IQ2_XS = 17,
    GG_TYPE_IQ3_XXS = 18,
    GG_TYPE_IQ1_S = 19,
    GG_TYPE_IQ4_NL = 20,
    GG_TYPE_IQ3_S = 21,
    GG_TYPE_IQ2_S = 22,
    GG_TYPE_IQ4_XS = 23,
    GG_TYPE_I32 = 26,
    GG_TYPE_I64 = 27,
    GG_TYPE_IQ1_M = 29,
    GG_TYPE_BF16 = 30,
    GG_TYPE_TQ1_0 = 34,
    GG_TYPE_TQ2_0 = 35,
    GG_TYPE_MXFP4 = 39,
    GG_TYPE_NVFP4 = 40,
    GG_TYPE_Q1_0 = 41,
    GG_TYPE_Q2_0 = 42,
    GG_TYPE_F8_E4M3 = 43,
    GG_TYPE_COUNT = 44,

    GG_OP_NONE = 0,
    GG_OP_ADD = 2,
    GG_OP_ADD_ID = 3,
    GG_OP_SUB = 5,
    GG_OP_MUL = 6,
    GG_OP_DIV = 7,
    GG_OP_CONCAT = 21,
    GG_OP_NORM = 23,
    GG_OP_RMS_NORM = 24,
    GG_OP_L2_NORM = 27,
    GG_OP_MUL_MAT = 28,
    GG_OP_MUL_MAT_ID = 29,
    GG_OP_SCALE = 31,
    GG_OP_CONT = 34,
    GG_OP_RESHAPE = 35,
    GG_OP_TRANSPOSE = 38,
    GG_OP_GET_ROWS = 39,
    GG_OP_SET_ROWS = 41,
    GG_OP_ROPE = 45,
    GG_OP_CLAMP = 47,
    GG_OP_ARGSORT = 66,
    GG_OP_FILL = 70,
    GG_OP_FLASH_ATTN_EXT = 71,
    GG_OP_UNARY = 89,
    GG_OP_CUSTOM = 93,
    GG_OP_GLU = 98,
};

// This is a slot that ggml allows to stay empty.
typedef void (*gg_unused)(void);

struct gg_backend;
struct gg_backend_buffer;
struct gg_backend_device;
struct gg_backend_reg;
struct gg_threadpool;

struct gg_tensor {
    int type;
    struct gg_backend_buffer *buffer;
    int64_t ne[4];
    size_t nb[4];
    int op;
    int32_t op_params[16];
    int32_t flags;
    struct gg_tensor *src[GG_MAX_SRC];
    struct gg_tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
    void *extra;
    char padding[8];
};

struct gg_hash_set {
    size_t size;
    uint32_t *used;
    struct gg_tensor **keys;
};

struct gg_cgraph {
    int size;
    int n_nodes;
    int n_leafs;
    struct gg_tensor **nodes;
    void *unused_1[4];
    struct gg_hash_set visited_hash_set;
    int unused_2;
    uint64_t uid;
};

struct gg_cplan {
    size_t work_size;
    uint8_t *work_data;
    void *unused[5];
};

struct gg_custom_op_params {
    void (*fun)(struct gg_tensor *node, int thread, int threads, void *userdata);
    int n_tasks;
    void *userdata;
};

struct gg_threadpool_params {
    bool cpumask[512];
    int n_threads;
    int prio;
    uint32_t poll;
    bool strict_cpu;
    bool paused;
};

struct gg_backend_buffer_type;

struct gg_backend_buffer_type_i {
    const char *(*get_name)(struct gg_backend_buffer_type *);
    struct gg_backend_buffer *(*alloc_buffer)(struct gg_backend_buffer_type *, size_t);
    gg_unused unused_1;
    size_t (*get_alignment)(struct gg_backend_buffer_type *);
    gg_unused unused_2;
    size_t (*get_alloc_size)(struct gg_backend_buffer_type *, const struct gg_tensor *);
    gg_unused unused_3;
    bool (*is_host)(struct gg_backend_buffer_type *);  // If this is empty, the memory is not the host's.
};

struct gg_backend_buffer_type {
    struct gg_backend_buffer_type_i iface;
    struct gg_backend_device *device;
    void *context;
};

struct gg_backend_buffer_i {
    void (*free_buffer)(struct gg_backend_buffer *);
    void *(*get_base)(struct gg_backend_buffer *);
    gg_unused unused_1[2];
    void (*set_tensor)(struct gg_backend_buffer *, struct gg_tensor *, const void *, size_t, size_t);
    void (*get_tensor)(struct gg_backend_buffer *, const struct gg_tensor *, void *, size_t, size_t);
    gg_unused unused_2[3];
    void (*clear)(struct gg_backend_buffer *, uint8_t);
    gg_unused unused_3[4];
};

struct gg_backend_buffer {
    struct gg_backend_buffer_i iface;
    struct gg_backend_buffer_type *buft;
    void *context;
    size_t size;
    int usage;
};

struct gg_backend_i {
    const char *(*get_name)(struct gg_backend *);
    void (*free)(struct gg_backend *);
    gg_unused unused_1;
    void (*get_tensor_async)(struct gg_backend *, const struct gg_tensor *, void *, size_t, size_t);
    gg_unused unused_2[8];
    int (*graph_compute)(struct gg_backend *, struct gg_cgraph *);
    gg_unused unused_3[3];
};

struct gg_backend {
    uint8_t (*guid)[16];
    struct gg_backend_i iface;
    struct gg_backend_device *device;
    void *context;
};

struct gg_backend_dev_props {
    const char *name;
    const char *description;
    size_t memory_free;
    size_t memory_total;
    int type;
    const char *device_id;
    bool unused[5];
};

struct gg_backend_device_i {
    const char *(*get_name)(struct gg_backend_device *);
    const char *(*get_description)(struct gg_backend_device *);
    void (*get_memory)(struct gg_backend_device *, size_t *, size_t *);
    int (*get_type)(struct gg_backend_device *);
    void (*get_props)(struct gg_backend_device *, struct gg_backend_dev_props *);
    struct gg_backend *(*init_backend)(struct gg_backend_device *, const char *);
    struct gg_backend_buffer_type *(*get_buffer_type)(struct gg_backend_device *);
    gg_unused unused_1[2];
    bool (*supports_op)(struct gg_backend_device *, const struct gg_tensor *);
    bool (*supports_buft)(struct gg_backend_device *, struct gg_backend_buffer_type *);
    gg_unused unused_2[4];
};

struct gg_backend_device {
    struct gg_backend_device_i iface;
    struct gg_backend_reg *reg;
    void *context;
};

struct gg_backend_reg_i {
    const char *(*get_name)(struct gg_backend_reg *);
    size_t (*get_device_count)(struct gg_backend_reg *);
    struct gg_backend_device *(*get_device)(struct gg_backend_reg *, size_t);
    void *(*get_proc_address)(struct gg_backend_reg *, const char *);
};

struct gg_backend_reg {
    int api_version;
    struct gg_backend_reg_i iface;
    void *context;
};

struct gg_type_traits {
    const char *type_name;
    int64_t blck_size;
    int64_t blck_size_interleave;
    size_t type_size;
    bool is_quantized;
    void (*to_float)(const void *, float *, int64_t);
    gg_unused unused;
};

// The loader hands these over. Each has its name in ggml, without the prefix.
struct gg_functions {
    struct gg_backend_buffer *(*backend_buffer_init)(struct gg_backend_buffer_type *,
                                                     struct gg_backend_buffer_i, void *, size_t);
    const struct gg_type_traits *(*get_type_traits)(unsigned);
    struct gg_cplan (*graph_plan)(const struct gg_cgraph *, int, struct gg_threadpool *);
    int (*graph_compute)(struct gg_cgraph *, struct gg_cplan *);
    struct gg_threadpool *(*threadpool_new)(struct gg_threadpool_params *);
    void (*threadpool_free)(struct gg_threadpool *);
};
