#include "runtime/fork.h"

#include <pthread.h>

#include <vector>

namespace anynpu {
namespace {

struct Mutexes {
  std::mutex list_mutex;
  std::vector<std::mutex*> list;
};

Mutexes& mutexes();

void lock_all() {
  mutexes().list_mutex.lock();
  for (std::mutex* mutex : mutexes().list) mutex->lock();
}

void unlock_all() {
  for (std::mutex* mutex : mutexes().list) mutex->unlock();
  mutexes().list_mutex.unlock();
}

Mutexes& mutexes() {
  static Mutexes* const all = [] {
    pthread_atfork(lock_all, unlock_all, unlock_all);
    return new Mutexes;
  }();
  return *all;
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::scoped_lock lock(mutexes().list_mutex);
  mutexes().list.push_back(this);
}

}  // namespace anynpu
