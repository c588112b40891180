#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/for_each.h"
#include "runtime/status.h"

// Where the keys of each query are, from lengths and block tables that only the device has. The
// keys of a call are numbered by slot: their place along the key's axes of tokens, flattened.
namespace anynpu::ops {

struct QueryPlace {
  int64_t item;
  int64_t first;    // The slot of the sequence's first key, unless they are paged.
  int64_t visible;  // How many of the sequence's keys the query may see. Padding sees none.
};

// Whatever the lengths hold, the places stay within the keys. Other kernels report them.
struct PlaceQueries {
  static constexpr std::string_view kName = "PlaceQueries";

  // Without `values`, every sequence fills its room.
  struct Lengths {
    const int32_t* values = nullptr;
    int64_t room = 0;     // The tokens of a sequence or, if they are packed, of them all.
    bool packed = false;  // The values are then cumulative.

    ANYNPU_HOST_DEVICE int64_t end(int64_t item) const {
      return values != nullptr ? within(values[item], room) : room;
    }
    ANYNPU_HOST_DEVICE int64_t begin(int64_t item) const {
      return packed && item > 0 ? within(end(item - 1), end(item)) : 0;
    }
  };

  int64_t count = 0;  // Of queries.
  int64_t items = 0;
  Lengths rows, keys;
  bool causal = false;  // The last query sees the last key.
  QueryPlace* places = nullptr;

  ANYNPU_HOST_DEVICE static int64_t within(int64_t value, int64_t most) {
    return value < 0 ? 0 : (value > most ? most : value);
  }

  ANYNPU_HOST_DEVICE int64_t item_of(int64_t token) const {
    if (!rows.packed) return token / rows.room;
    int64_t low = 0;
    for (int64_t high = items - 1; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (rows.values[middle] <= token) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  ANYNPU_HOST_DEVICE void operator()(int64_t token) const {
    const int64_t item = item_of(token);
    const int64_t later_rows = rows.end(item) - 1 - (rows.packed ? token : token % rows.room);
    const int64_t length = keys.end(item) - keys.begin(item);
    places[token] = {item, keys.packed ? keys.begin(item) : item * keys.room,
                     later_rows < 0 ? 0 : within(causal ? length - later_rows : length, length)};
  }
};

struct KeySlots {
  const QueryPlace* places = nullptr;
  const int32_t* table = nullptr;  // [items, columns], if the keys are paged.
  int64_t columns = 0;
  int64_t blocks = 0;
  int64_t block_size = 1;
  Reporter report;  // Of a block that the cache lacks.

  // -1 if the query does not see that position of its sequence.
  ANYNPU_HOST_DEVICE int64_t operator()(int64_t token, int64_t position) const {
    const QueryPlace place = places[token];
    if (position >= place.visible) return -1;
    if (table == nullptr) return place.first + position;
    const int64_t block = table[place.item * columns + position / block_size];
    if (block >= 0 && block < blocks) return block * block_size + position % block_size;
    report(block, blocks);
    return -1;
  }
};

// The slots, or -1, of the keys that each query selects. An index stands for `run` keys in a row.
struct SelectKeys {
  static constexpr std::string_view kName = "SelectKeys";

  int64_t count = 0;                 // Queries times `width` times `run`.
  const int32_t* indices = nullptr;  // [queries, width]: those below `bound`, then only -1.
  int64_t width = 0;
  int64_t run = 1;
  int64_t bound = 0;
  KeySlots slot_of;
  int64_t* slots = nullptr;
  Reporter report;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t at = i / run, token = at / width, index = indices[at];
    slots[i] = -1;
    if (index == -1 || slot_of.places[token].visible == 0) return;
    if (index < 0 || index >= bound || (at % width > 0 && indices[at - 1] == -1)) {
      report(index, bound);
    } else {
      slots[i] = slot_of(token, index * run + i % run);
    }
  }
};

}  // namespace anynpu::ops
