// Berth's GPU allocator for programs and frameworks in any language. Link libberth_malloc, which needs no cuDNN.
//
// Each card gets one pool, in its primary context. A `device` is CUDA's number for a card, and a `stream` is a
// cudaStream_t. Every function is thread-safe, and leaves the thread's current context unchanged.
#pragma once

// NOLINTBEGIN(modernize-*): this header is C.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  BERTH_OK = 0,
  BERTH_OUT_OF_MEMORY = 1,     // Every live block is as it was, and the allocator is still usable.
  BERTH_INVALID_ARGUMENT = 2,  // Also for a use that the allocator does not support.
  BERTH_DEVICE_ERROR = 3,
  BERTH_FAILED = 4,
} berth_status;

// The message of this thread's latest failure. It is valid until the thread's next failure.
const char* berth_last_error(void);

// Limits the whole process on each card, including the context and libraries. `memory_fraction` is in (0, 1].
// `memory_limit` is a size such as "10GiB", or null. The smaller holds. Without `allow_growth`, a pool takes its whole
// limit at first use. After the first allocation, only the same values are accepted.
berth_status berth_configure_memory(double memory_fraction, const char* memory_limit, bool allow_growth);

// Gives memory that is aligned to 512 bytes, or null for zero bytes. Work on `stream` may use it at once. The stream
// must stay valid until the block is freed. Two cases are refused: cudaStreamPerThread, and a stream that is being
// captured and that no graph pool covers.
berth_status berth_malloc(void** pointer, size_t bytes, int device, void* stream);
// Any thread may free a block, as soon as the block's last use has been issued. Null is ignored.
berth_status berth_free(void* pointer);
// Notes that another stream uses the block too. Once freed, the block is not reused until the work that this stream had
// by then is done. A pointer that is not from berth_malloc is ignored.
berth_status berth_record_stream(void* pointer, void* stream);
// Waits for the cards, and gives back every free page. It does nothing while a graph pool is open.
berth_status berth_empty_cache(void);

// A graph pool holds the memory of captured CUDA graphs. Its addresses stay mapped, and only later captures into the
// same pool reuse them. The caller chooses the id.
typedef struct {
  uint64_t high;
  uint64_t low;
} berth_pool_id;

// Call this before a capture begins. Until berth_end_graph_pool, the pool serves each request on `device` for whose
// stream `covers` returns true. `covers` must not call the allocator. Meanwhile no request waits for a card, since that
// would end the capture, so free pages cannot move.
berth_status berth_begin_graph_pool(int device, berth_pool_id id, bool (*covers)(void* stream, void* context),
                                    void* context);
berth_status berth_end_graph_pool(int device, berth_pool_id id);
// Call this once for each berth_begin_graph_pool, when that graph will not be launched again.
berth_status berth_release_graph_pool(int device, berth_pool_id id);

// In bytes. All the memory of a graph pool counts as in use.
typedef struct {
  size_t in_use;
  size_t peak_in_use;
  size_t reserved;
  size_t peak_reserved;
  size_t outside;  // The context, the libraries and a margin for their growth.
  size_t limit;
} berth_memory_stats;

// Gives zeros for a card that has had no allocation.
berth_status berth_get_memory_stats(int device, berth_memory_stats* stats);
berth_status berth_reset_peak_stats(int device);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)
