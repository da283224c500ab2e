/* The virtual cards. Their bookkeeping is real and they do no arithmetic.
 * Declarations follow the CUDA 11.2, cuDNN 8.1 and NVML interfaces on Linux x86-64. */
#pragma once

#include <stddef.h>

#define API __attribute__((visibility("default")))
#define MIB ((size_t)1 << 20)
#define MAX_CARDS 16

enum Workspace { WORKSPACE_NONE, WORKSPACE_ESTIMATE, WORKSPACE_LIMIT };

/* Mirrored by _Machine in loader.py. */
typedef struct {
  size_t capacity;
  size_t context; /* charged to a card when it is first used */
  int count;
  int visible_count;
  int visible[MAX_CARDS]; /* CUDA's device numbers to NVML's */
  int major, minor;
  enum Workspace workspace;
  char name[96];
} Machine;

extern Machine machine;

size_t card_used(int card);
void card_uuid(int card, unsigned char uuid[16]);

/* Notes that a size handed to MXNet is an estimate, and returns it. */
enum Estimate { ESTIMATE_CONVOLUTION, ESTIMATE_RNN, ESTIMATE_DROPOUT, ESTIMATE_KINDS };
size_t estimated(enum Estimate kind, size_t bytes);
