// Initialisation, devices and contexts in a plain C program, with two devices of 8 GiB.

#include <acl/acl.h>
#include <aclnnop/aclnn_cast.h>
#include <pthread.h>
#include <stdlib.h>

#define EXPECT(call, expected) expect(__LINE__, #call, (call), (expected))

static void expect(int line, const char* call, int actual, int expected) {
  if (actual == expected) return;
  fprintf(stderr, "line %d: %s gave %d, not %d (%s)\n", line, call, actual, expected,
          aclGetRecentErrMsg());
  exit(EXIT_FAILURE);
}

static int thread_device(void) {
  int32_t device = -1;
  return aclrtGetDevice(&device) == ACL_SUCCESS ? device : -1;
}

static aclrtStream g_stream;

static void* borrow_context(void* context) {
  EXPECT(aclrtSynchronizeStream(g_stream), ACL_ERROR_RT_CONTEXT_NULL);
  EXPECT(aclrtSetCurrentContext(context), ACL_SUCCESS);
  EXPECT(thread_device(), 1);
  EXPECT(aclrtSynchronizeStream(g_stream), ACL_SUCCESS);
  return NULL;
}

static void test_initialisation(void) {
  void* block = NULL;
  EXPECT(aclFinalize(), ACL_ERROR_UNINITIALIZE);
  EXPECT(aclInit("no-such-file.json"), ACL_ERROR_INVALID_PARAM);
  EXPECT(aclInit(NULL), ACL_SUCCESS);
  EXPECT(aclInit(""), ACL_ERROR_REPEAT_INITIALIZE);
  EXPECT(aclrtMalloc(&block, 8, ACL_MEM_MALLOC_HUGE_FIRST), ACL_ERROR_RT_CONTEXT_NULL);
  EXPECT(aclrtCreateStream(&g_stream), ACL_ERROR_RT_CONTEXT_NULL);
  EXPECT(aclrtSetDevice(2), ACL_ERROR_RT_INVALID_DEVICEID);
  EXPECT(aclrtSetDevice(-1), ACL_ERROR_RT_INVALID_DEVICEID);
  EXPECT(aclFinalize(), ACL_SUCCESS);
  EXPECT(aclFinalize(), ACL_ERROR_REPEAT_FINALIZE);
  EXPECT(aclInit(NULL), ACL_SUCCESS);
}

static void test_resets_are_counted(void) {
  EXPECT(aclrtSetDevice(0), ACL_SUCCESS);
  EXPECT(aclrtSetDevice(0), ACL_SUCCESS);
  EXPECT(aclrtCreateStream(&g_stream), ACL_SUCCESS);
  EXPECT(aclrtResetDevice(0), ACL_SUCCESS);
  EXPECT(aclrtSynchronizeStream(g_stream), ACL_SUCCESS);
  EXPECT(aclrtResetDevice(0), ACL_SUCCESS);
  EXPECT(aclrtSynchronizeStream(g_stream), ACL_ERROR_RT_STREAM_CONTEXT);
  EXPECT(aclrtSynchronizeDevice(), ACL_ERROR_RT_CONTEXT_NULL);
}

static void test_contexts(void) {
  aclrtContext first = NULL;
  aclrtContext second = NULL;
  aclrtContext current = NULL;
  pthread_t thread;
  EXPECT(aclrtSetDevice(0), ACL_SUCCESS);
  EXPECT(aclrtGetCurrentContext(&first), ACL_SUCCESS);
  EXPECT(aclrtCreateContext(&second, 1), ACL_SUCCESS);
  EXPECT(aclrtGetCurrentContext(&current), ACL_SUCCESS);
  EXPECT(current == second, true);
  EXPECT(aclrtCreateStream(&g_stream), ACL_SUCCESS);
  EXPECT(aclrtSetCurrentContext(first), ACL_SUCCESS);
  EXPECT(pthread_create(&thread, NULL, borrow_context, second), 0);
  EXPECT(pthread_join(thread, NULL), 0);
  EXPECT(thread_device(), 0);

  EXPECT(aclrtDestroyContext(first), ACL_ERROR_INVALID_PARAM);
  EXPECT(aclrtDestroyContext(second), ACL_SUCCESS);
  EXPECT(aclrtSetCurrentContext(second), ACL_ERROR_INVALID_PARAM);
  EXPECT(aclrtSynchronizeStream(g_stream), ACL_ERROR_RT_STREAM_CONTEXT);
}

static void test_the_chip_limits_memory(void) {
  const size_t size = (size_t)5 << 30;
  void* first = NULL;
  void* second = NULL;
  if (aclrtMalloc(&first, size, ACL_MEM_MALLOC_HUGE_FIRST) != ACL_SUCCESS)
    return;  // A small machine.
  EXPECT(aclrtMalloc(&second, size, ACL_MEM_MALLOC_HUGE_FIRST), ACL_ERROR_RT_MEMORY_ALLOCATION);
  EXPECT(aclrtFree(first), ACL_SUCCESS);
  EXPECT(aclrtMalloc(&second, size, ACL_MEM_MALLOC_HUGE_FIRST), ACL_SUCCESS);
}

// Leaves a stream, memory, tensors and pending work behind.
static void test_exit_with_live_objects(void) {
  const int64_t count = 1 << 22;
  void* data[2];
  aclTensor* tensors[2];
  for (int i = 0; i < 2; ++i) {
    EXPECT(aclrtMalloc(&data[i], count * 4, ACL_MEM_MALLOC_HUGE_FIRST), ACL_SUCCESS);
    tensors[i] = aclCreateTensor(&count, 1, i == 0 ? ACL_INT32 : ACL_FLOAT, NULL, 0, ACL_FORMAT_ND,
                                 &count, 1, data[i]);
  }
  uint64_t size = 0;
  aclOpExecutor* executor = NULL;
  EXPECT(aclrtCreateStream(&g_stream), ACL_SUCCESS);
  EXPECT(aclnnCastGetWorkspaceSize(tensors[0], ACL_FLOAT, tensors[1], &size, &executor), 0);
  EXPECT(aclnnCast(NULL, size, executor, g_stream), ACLNN_SUCCESS);
}

int main(void) {
  test_initialisation();
  test_resets_are_counted();
  test_contexts();
  test_the_chip_limits_memory();
  test_exit_with_live_objects();
  puts("done");
  return 0;
}
