/* Reductions. As on a card, each step rounds to the data's own type, and whole numbers wrap around. */
#include "ranks.h"

typedef union {
  float number;
  uint32_t bits;
} single;

static float from_bfloat(uint16_t bits) { return (single){.bits = (uint32_t)bits << 16}.number; }

static uint16_t to_bfloat(float number) {
  uint32_t bits = (single){number}.bits;
  return number != number ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static float from_half(uint16_t bits) {
  single size = {.bits = (bits & 0x7fffu) << 13};
  if ((bits & 0x7c00) == 0x7c00)
    size.bits |= 0x7f800000;
  else
    size.number *= 0x1p112f;
  return bits >> 15 ? -size.number : size.number;
}

static uint16_t to_half(float number) {
  uint16_t sign = (single){number}.bits >> 16 & 0x8000;
  single size = {.bits = (single){number}.bits & 0x7fffffff};
  if (number != number) return 0x7e00;
  if (size.number >= 65520) return sign | 0x7c00;
  if (size.number < 0x1p-14f) return sign | ((single){size.number + 0.5f}.bits & 0x7ff); /* in 2^-24ths */
  return sign | (size.bits - (112u << 23) + 0xfff + (size.bits >> 13 & 1)) >> 13;
}

/* Each type: its code, how it is stored, and the ways out of and into that. */
/* clang-format off */
#define WHOLE(X)                                                     \
  X(INT8, int8_t, , ) X(INT32, int32_t, , ) X(INT64, int64_t, , )    \
  X(UINT8, uint8_t, , ) X(UINT32, uint32_t, , ) X(UINT64, uint64_t, , )
#define FLOATING(X)                                                  \
  X(FLOAT16, uint16_t, from_half, to_half) X(FLOAT32, float, , )     \
  X(BFLOAT16, uint16_t, from_bfloat, to_bfloat) X(FLOAT64, double, , )
/* clang-format on */

size_t width_of(int type) {
#define WIDTH(code, T, load, store) \
  if (type == code) return sizeof(T);
  WHOLE(WIDTH) FLOATING(WIDTH) return 1; /* the 8-bit floats */
}

void fold(void *total, const void *next, size_t count, int type, int op) {
#define FOLD(code, T, load, store)                                                                           \
  for (size_t i = 0; type == code && i < count; i++) {                                                       \
    __auto_type a = load(((T *)total)[i]);                                                                   \
    __typeof__(a) b = load(((const T *)next)[i]);                                                            \
    bool keeps = b != b || (op == MAXIMUM ? a > b : a < b);                                                  \
    ((T *)total)[i] = store(op == PRODUCT ? a * b : op != MAXIMUM && op != MINIMUM ? a + b : keeps ? a : b); \
  }
  WHOLE(FOLD) FLOATING(FOLD)
}

void scale(void *numbers, size_t count, int type, double factor) {
#define SCALE(code, T, load, store)                                            \
  for (T *each = numbers; type == code && each < (T *)numbers + count; each++) \
    *each = store(load(*each) * factor);
  FLOATING(SCALE)
}

void divide(void *numbers, size_t count, int type, int divisor) {
#define DIVIDE(code, T, load, store) \
  for (T *each = numbers; type == code && each < (T *)numbers + count; each++) *each /= divisor;
  WHOLE(DIVIDE)
}

double number_at(const void *address, int type) {
#define LOAD(code, T, load, store) \
  if (type == code) return load(*(const T *)address);
  WHOLE(LOAD) FLOATING(LOAD) return 0;
}
