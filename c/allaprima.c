/* Checks arguments and launches the kernels that generate.py compiled. */
#include "allaprima.h"

#include <cuda.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#include "compiled.h"

enum { KERNEL_COUNT = sizeof KERNELS / sizeof *KERNELS };

struct allaprima {
  CUmodule modules[KERNEL_COUNT];
  CUfunction functions[KERNEL_COUNT]; /* null for other architectures' kernels */
};

static _Thread_local const char *last_error = "";

const char *allaprima_last_error(void) { return last_error; }

static int set_error(CUresult status, const char *message) {
  last_error = message;
  return status;
}

static int check_driver(CUresult status) {
  if (status && cuGetErrorString(status, &last_error)) last_error = "unknown CUDA error";
  return status;
}

#define TRY(call) do { int status_ = (call); if (status_) return status_; } while (0)
#define REQUIRE(condition, message) TRY((condition) ? 0 : set_error(CUDA_ERROR_INVALID_VALUE, message))
#define REQUIRE_TENSOR(x) REQUIRE((x) && (uintptr_t)(x) % 16 == 0, #x " must be a device pointer aligned to 16 bytes")

static int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static int load_kernels(allaprima *handle) {
  CUdevice device;
  int major, minor, architecture = 0;
  TRY(check_driver(cuCtxGetDevice(&device)));
  TRY(check_driver(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)));
  TRY(check_driver(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)));
  for (const struct kernel *k = KERNELS; k < KERNELS + KERNEL_COUNT; k++) {
    /* Code runs on later minor versions, except that from sm_90 Triton uses instructions of one version alone. */
    int is_compatible = k->architecture / 10 == major && (major < 9 ? k->architecture % 10 <= minor : k->architecture % 10 == minor);
    if (is_compatible && k->architecture > architecture) architecture = k->architecture;
  }
  if (!architecture) return set_error(CUDA_ERROR_NO_BINARY_FOR_GPU, "add this device to CMAKE_CUDA_ARCHITECTURES");
  for (int i = 0; i < KERNEL_COUNT; i++) {
    if (KERNELS[i].architecture != architecture) continue;
    TRY(check_driver(cuModuleLoadData(&handle->modules[i], KERNELS[i].cubin)));
    TRY(check_driver(cuModuleGetFunction(&handle->functions[i], handle->modules[i], KERNELS[i].name)));
    TRY(check_driver(cuFuncSetAttribute(handle->functions[i], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, KERNELS[i].shared)));
  }
  return 0;
}

int allaprima_create(allaprima **handle) {
  REQUIRE(handle, "handle must not be null");
  *handle = calloc(1, sizeof **handle);
  int status = *handle ? load_kernels(*handle) : set_error(CUDA_ERROR_OUT_OF_MEMORY, "out of host memory");
  if (status) {
    allaprima_destroy(*handle);
    *handle = NULL;
  }
  return status;
}

void allaprima_destroy(allaprima *handle) {
  for (int i = 0; handle && i < KERNEL_COUNT; i++)
    if (handle->modules[i]) cuModuleUnload(handle->modules[i]);
  free(handle);
}

/* The narrowest loaded kernel of a family whose tile holds `width` channels. */
static int find_kernel(const allaprima *handle, enum family family, allaprima_dtype dtype, int width, const struct kernel **found) {
  for (int i = 0; i < KERNEL_COUNT; i++) {
    *found = &KERNELS[i];
    if (handle->functions[i] && KERNELS[i].family == family && KERNELS[i].dtype == dtype && KERNELS[i].width >= width)
      return 0;
  }
  return set_error(CUDA_ERROR_NOT_SUPPORTED, "no kernel was compiled for this dtype, this many channels and this device");
}

static int launch_kernel(const allaprima *handle, const struct kernel *k, CUstream stream, int64_t programs, void **arguments) {
  REQUIRE(programs <= INT32_MAX, "shape is too large for one launch");
  CUfunction function = handle->functions[k - KERNELS];
  return check_driver(cuLaunchKernel(function, programs, 1, 1, k->threads, 1, 1, k->shared, stream, arguments, NULL));
}

static int check_shape(allaprima_shape s) {
  REQUIRE(s.batch > 0 && s.height > 0 && s.width > 0, "shape must have a positive batch, height and width");
  REQUIRE(s.channels > 0 && s.channels % 8 == 0, "shape.channels must be a positive multiple of 8");
  REQUIRE((int64_t)s.height * s.width <= 1 << 30, "shape must have at most 2^30 pixels per image");
  return 0;
}

/* The pixels that one program reduces: few enough to fill a GPU at batch 1, and whole tiles. */
static int get_split_size(allaprima_shape s) {
  int64_t splits = ceil_div(TARGET_PROGRAM_COUNT, s.batch * ceil_div(s.channels, NORM_BLOCK_C));
  int64_t tiles = ceil_div(ceil_div(s.height * s.width, NORM_BLOCK_P), splits);
  return NORM_BLOCK_P * (tiles < MIN_TILES_PER_SPLIT ? MIN_TILES_PER_SPLIT : tiles);
}

static int count_splits(allaprima_shape s) { return ceil_div(s.height * s.width, get_split_size(s)); }

static int64_t count_norm_programs(allaprima_shape s) { return ceil_div(s.channels, NORM_BLOCK_C) * s.batch * count_splits(s); }

size_t allaprima_workspace_size(allaprima_shape s) {
  return check_shape(s) ? 0 : 2 * sizeof(float) * s.batch * s.channels * (1 + count_splits(s));
}

/* Writes the means and reciprocal standard deviations of `groups` equal groups of images to the start of the workspace. */
static int compute_statistics(const allaprima *handle, CUstream stream, allaprima_shape s, const void *x, int groups, float eps,
                      float *workspace) {
  const struct kernel *k;
  int pixels = s.height * s.width, c = s.channels;
  float *partials = workspace + (size_t)2 * s.batch * c;
  TRY(find_kernel(handle, MOMENTS, s.dtype, 0, &k));
  struct moments moments = {
      .X = x, .x_n = (int64_t)pixels * c, .x_p = c, .Out = partials, .P = pixels, .C = c, .split_size = get_split_size(s), .eps = eps};
  TRY(launch_kernel(handle, k, stream, count_norm_programs(s), MOMENTS_ARGUMENTS(moments)));
  TRY(find_kernel(handle, MERGE, s.dtype, 0, &k));
  struct merge merge = {
      .Partials = partials, .Stats = workspace, .partial_count = s.batch / groups * count_splits(s), .P = pixels, .C = c, .split_size = get_split_size(s),
      .eps = eps};
  return launch_kernel(handle, k, stream, groups * ceil_div(c, k->width), MERGE_ARGUMENTS(merge));
}

int allaprima_adain(const allaprima *handle, allaprima_stream stream, allaprima_shape s, void *y, const void *x,
                    const void *gamma, const void *beta, float eps, float negative_slope, void *workspace) {
  REQUIRE(handle, "handle must not be null");
  TRY(check_shape(s));
  REQUIRE_TENSOR(y); REQUIRE_TENSOR(x); REQUIRE_TENSOR(gamma); REQUIRE_TENSOR(beta); REQUIRE_TENSOR(workspace);
  const struct kernel *k;
  TRY(find_kernel(handle, INSTANCE, s.dtype, 0, &k));
  TRY(compute_statistics(handle, stream, s, x, s.batch, eps, workspace));
  int pixels = s.height * s.width, c = s.channels;
  int64_t image = (int64_t)pixels * c;
  struct instance a = {
      .X = x, .x_n = image, .x_p = c, .Y = y, .y_n = image, .y_p = c, .Gamma = gamma, .gamma_n = c, .Beta = beta,
      .beta_n = c, .Stats = workspace, .P = pixels, .C = c, .split_size = get_split_size(s), .offset = 1, .eps = eps,
      .slope = negative_slope};
  return launch_kernel(handle, k, stream, count_norm_programs(s), INSTANCE_ARGUMENTS(a));
}

int allaprima_spade(const allaprima *handle, allaprima_stream stream, allaprima_shape s, allaprima_norm norm, void *y,
                    const void *x, const void *gamma, const void *beta, float eps, float negative_slope,
                    void *workspace) {
  REQUIRE(handle, "handle must not be null");
  TRY(check_shape(s));
  REQUIRE((unsigned)norm <= ALLAPRIMA_STORED, "norm must be an allaprima_norm");
  REQUIRE_TENSOR(y); REQUIRE_TENSOR(x); REQUIRE_TENSOR(gamma); REQUIRE_TENSOR(beta);
  const struct kernel *k;
  if (norm == ALLAPRIMA_POSITIONAL) {
    TRY(find_kernel(handle, POSITIONAL, s.dtype, s.channels, &k));
  } else {
    REQUIRE_TENSOR(workspace);
    TRY(find_kernel(handle, SPADE, s.dtype, 0, &k));
    if (norm != ALLAPRIMA_STORED)
      TRY(compute_statistics(handle, stream, s, x, norm == ALLAPRIMA_INSTANCE ? s.batch : 1, eps, workspace));
  }
  int pixels = s.height * s.width, c = s.channels;
  int64_t image = (int64_t)pixels * c;
  struct spade a = {
      .X = x, .x_n = image, .x_p = c, .Y = y, .y_n = image, .y_p = c, .Gamma = gamma, .gamma_n = image, .gamma_p = c,
      .Beta = beta, .beta_n = image, .beta_p = c, .Stats = workspace, .P = pixels, .W = s.width, .C = c,
      .per_sample = norm == ALLAPRIMA_INSTANCE, .eps = eps, .slope = negative_slope};
  return launch_kernel(handle, k, stream, s.batch * ceil_div(pixels, k->tile) * ceil_div(c, k->width), SPADE_ARGUMENTS(a));
}

int allaprima_window_attention(const allaprima *handle, allaprima_stream stream, allaprima_shape s, int heads,
                               int window_height, int window_width, void *out, const void *q, const void *k,
                               const void *v, int token_stride) {
  REQUIRE(handle, "handle must not be null");
  TRY(check_shape(s));
  REQUIRE(heads > 0 && s.channels / 8 % heads == 0, "heads must divide shape.channels into multiples of 8");
  REQUIRE(window_height > 0 && s.height % window_height == 0, "window_height must divide shape.height");
  REQUIRE(window_width > 0 && s.width % window_width == 0, "window_width must divide shape.width");
  REQUIRE(token_stride >= s.channels && token_stride % 8 == 0, "token_stride must be a multiple of 8, from shape.channels up");
  int64_t pixels = s.height * s.width;
  REQUIRE(pixels * token_stride <= INT32_MAX, "shape must have fewer than 2^31 elements per image");
  REQUIRE_TENSOR(out); REQUIRE_TENSOR(q); REQUIRE_TENSOR(k); REQUIRE_TENSOR(v);
  int dim = s.channels / heads, window_rows = s.height / window_height, window_columns = s.width / window_width;
  const struct kernel *kernel;
  TRY(find_kernel(handle, ATTENTION, s.dtype, dim, &kernel));
#define STRIDES(name, token) \
  .name##_0 = pixels * (token), .name##_1 = s.width * (token), .name##_2 = (token), .name##_3 = dim
  struct attention a = {
      .Q = q, .K = k, .V = v, .Out = out, STRIDES(q_strides, token_stride), STRIDES(k_strides, token_stride),
      STRIDES(v_strides, token_stride), STRIDES(out_strides, s.channels), .geometry_0 = window_rows, .geometry_1 = window_columns,
      .geometry_2 = window_height, .geometry_3 = window_width, .geometry_4 = heads, .geometry_5 = dim,
      .scale = 1 / sqrtf(dim)};
  int64_t programs = ceil_div(window_height * window_width, kernel->tile) * window_rows * window_columns * heads * s.batch;
  return launch_kernel(handle, kernel, stream, programs, ATTENTION_ARGUMENTS(a));
}
