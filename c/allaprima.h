/* The forward passes of AdaIN, SPADE and window attention, for inference without Python.
 *
 * Tensors are dense, channels-last device memory aligned to 16 bytes, and their channels are a multiple of 8. Calls
 * only enqueue kernels: they neither allocate nor synchronize, so CUDA graphs can capture them, and threads may share a handle.
 *
 * Every `int` result is a CUresult: 0 for success, CUDA_ERROR_INVALID_VALUE (1) for an invalid argument, and
 * CUDA_ERROR_NOT_SUPPORTED (801) where no kernel was compiled for the type, width or device.
 */
#ifndef ALLAPRIMA_H
#define ALLAPRIMA_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct allaprima allaprima;
typedef struct CUstream_st *allaprima_stream; /* a CUstream or a cudaStream_t */

typedef enum { ALLAPRIMA_FLOAT32, ALLAPRIMA_FLOAT16, ALLAPRIMA_BFLOAT16 } allaprima_dtype;

typedef enum {
  ALLAPRIMA_POSITIONAL, /* over each pixel's channels, at most 1024, with unbiased variance; needs no workspace */
  ALLAPRIMA_INSTANCE,
  ALLAPRIMA_BATCH,
  ALLAPRIMA_STORED /* the workspace holds, as floats, every channel's mean and then every 1 / sqrt(variance + eps) */
} allaprima_norm;

typedef struct {
  allaprima_dtype dtype;
  int batch, height, width, channels;
} allaprima_shape;

/* Loads the kernels into the current CUDA context, which must also be current for every other call.
 * Returns CUDA_ERROR_NO_BINARY_FOR_GPU (209) if the library was built for other architectures. */
int allaprima_create(allaprima **handle);
void allaprima_destroy(allaprima *handle);

/* The error message of this thread's last failed call. */
const char *allaprima_last_error(void);

/* Bytes of device memory that the two norms need as `workspace`. Calls that may overlap need one each. */
size_t allaprima_workspace_size(allaprima_shape shape);

/* y = leaky_relu(instance_norm(x) * (1 + gamma) + beta), with gamma and beta of (batch, channels). */
int allaprima_adain(const allaprima *handle, allaprima_stream stream, allaprima_shape shape, void *y, const void *x,
                    const void *gamma, const void *beta, float eps, float negative_slope, void *workspace);

/* y = leaky_relu(norm(x) * (1 + gamma) + beta), with gamma and beta of x's shape. */
int allaprima_spade(const allaprima *handle, allaprima_stream stream, allaprima_shape shape, allaprima_norm norm,
                    void *y, const void *x, const void *gamma, const void *beta, float eps, float negative_slope,
                    void *workspace);

/* Softmax attention inside each window, from sm_80. `heads` divides the channels into multiples of 8, up to 128.
 * `token_stride` is the number of elements from one token of q, k or v to the next: the channels for separate
 * tensors, and three times as many for the thirds of one projection. */
int allaprima_window_attention(const allaprima *handle, allaprima_stream stream, allaprima_shape shape, int heads,
                               int window_height, int window_width, void *out, const void *q, const void *k,
                               const void *v, int token_stride);

#ifdef __cplusplus
}
#endif
#endif
