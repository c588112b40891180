// An allocator as a program would write it, which counts its calls.
#include <sys/types.h>

#include "acl/acl_rt.h"

long allocated = 0, freed = 0;
void* latest = NULL;

void* counted_malloc(ssize_t size, int device, aclrtStream stream) {
  if (size > 1 << 20) return NULL;
  if (aclrtMallocAlign32(&latest, size, ACL_MEM_MALLOC_HUGE_FIRST) != ACL_SUCCESS) return NULL;
  allocated += size;
  return latest;
}

void counted_free(void* block, ssize_t size, int device, aclrtStream stream) {
  if (aclrtFree(block) == ACL_SUCCESS) freed += size;
}
