#pragma once

// Symbols are hidden by default. This marks the ones that our other libraries use; they are not a
// public interface.
#define ANYNPU_API __attribute__((visibility("default")))
