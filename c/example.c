/* Runs each operator in float32 on the first GPU and compares it with its formula. Exits with 77 without a GPU. */
#include <allaprima.h>
#include <cuda.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { N = 2, H = 12, W = 18, C = 48, P = H * W, SIZE = N * P * C, HEADS = 2, DIM = C / HEADS, WINDOW_H = 12, WINDOW_W = 6 };
static const float EPS = 1e-5f, SLOPE = 0.2f;
static float input[3 * SIZE], result[SIZE];
static const float *x = input, *scale = input + SIZE, *shift = input + 2 * SIZE;

#define CHECK(call) do { int status = (call); if (status) { \
    fprintf(stderr, "%s: error %d %s\n", #call, status, allaprima_last_error()); exit(1); } } while (0)

/* Element i, normalized among the `count` elements that start at `first`, `step` apart, and modulated. */
static double compute_modulated(int i, int first, int step, int count, int correction, int parameter) {
  double mean = 0, variance = 0;
  for (int j = 0; j < count; j++) mean += (double)x[first + j * step] / count;
  for (int j = 0; j < count; j++) variance += pow(x[first + j * step] - mean, 2) / (count - correction);
  double y = (x[i] - mean) / sqrt(variance + EPS) * (1 + scale[parameter]) + shift[parameter];
  return y > 0 ? y : SLOPE * y;
}

static double adain(int i) { return compute_modulated(i, i / (P * C) * P * C + i % C, C, P, 0, i / (P * C) * C + i % C); }
static double spade_positional(int i) { return compute_modulated(i, i / C * C, 1, C, 1, i); }
static double spade_instance(int i) { return compute_modulated(i, i / (P * C) * P * C + i % C, C, P, 0, i); }
static double spade_batch(int i) { return compute_modulated(i, i % C, C, N * P, 0, i); }

/* Here the input is one projection: each token holds its q, k and v in turn. */
static double attention(int i) {
  int token = i / C, head = i % C / DIM * DIM;
  int origin = token / W / WINDOW_H * WINDOW_H * W + token % W / WINDOW_W * WINDOW_W;
  double sum = 0, total = 0;
  for (int j = 0; j < WINDOW_H * WINDOW_W; j++) {
    const float *other = input + (origin + j / WINDOW_W * W + j % WINDOW_W) * 3 * C;
    double score = 0;
    for (int d = head; d < head + DIM; d++) score += (double)input[token * 3 * C + d] * other[C + d];
    double weight = exp(score / sqrt(DIM));
    total += weight;
    sum += weight * other[2 * C + i % C];
  }
  return sum / total;
}

static int count_mismatches(const char *name, CUdeviceptr output, double (*formula)(int)) {
  CHECK(cuMemcpyDtoH(result, output, sizeof result));
  int mismatches = 0;
  for (int i = 0; i < SIZE; i++) mismatches += !(fabs(result[i] - formula(i)) < 1e-4);
  printf("%s: %d of %d values differ\n", name, mismatches, SIZE);
  return mismatches;
}

int main(void) {
  CUdevice device;
  CUcontext context;
  if (cuInit(0) || cuDeviceGet(&device, 0)) return puts("no GPU"), 77;
  CHECK(cuDevicePrimaryCtxRetain(&context, device));
  CHECK(cuCtxSetCurrent(context));
  allaprima *handle;
  CHECK(allaprima_create(&handle));

  allaprima_shape shape = {ALLAPRIMA_FLOAT32, N, H, W, C};
  CUdeviceptr inputs, output, scratch;
  CHECK(cuMemAlloc(&inputs, sizeof input));
  CHECK(cuMemAlloc(&output, sizeof result));
  CHECK(cuMemAlloc(&scratch, allaprima_workspace_size(shape)));
  for (int i = 0; i < 3 * SIZE; i++) input[i] = 4.0f * rand() / (float)RAND_MAX - 2;
  CHECK(cuMemcpyHtoD(inputs, input, sizeof input));
  float *a = (float *)inputs, *y = (float *)output, *workspace = (float *)scratch;

  CHECK(allaprima_adain(handle, NULL, shape, y, a, a + SIZE, a + 2 * SIZE, EPS, SLOPE, workspace));
  int mismatches = count_mismatches("adain", output, adain);

  /* The last reads the statistics that the one before it left in the workspace. */
  const char *names[] = {"spade, positional", "spade, instance", "spade, batch", "spade, stored"};
  double (*formulas[])(int) = {spade_positional, spade_instance, spade_batch, spade_batch};
  for (allaprima_norm norm = ALLAPRIMA_POSITIONAL; norm <= ALLAPRIMA_STORED; norm++) {
    CHECK(cuMemsetD8(output, 0xff, sizeof result));
    CHECK(allaprima_spade(handle, NULL, shape, norm, y, a, a + SIZE, a + 2 * SIZE, EPS, SLOPE, workspace));
    mismatches += count_mismatches(names[norm], output, formulas[norm]);
  }

  int attention_status = allaprima_window_attention(handle, NULL, shape, HEADS, WINDOW_H, WINDOW_W, y, a, a + C, a + 2 * C, 3 * C);
  if (attention_status == CUDA_ERROR_NOT_SUPPORTED) {
    puts("window attention: needs sm_80");
  } else {
    CHECK(attention_status);
    mismatches += count_mismatches("window attention", output, attention);
  }

  allaprima_destroy(handle);
  CHECK(cuMemFree(inputs));
  CHECK(cuMemFree(output));
  CHECK(cuMemFree(scratch));
  CHECK(cuDevicePrimaryCtxRelease(device));
  return mismatches != 0;
}
