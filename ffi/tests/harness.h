// A test is a function that throws when it fails.
#pragma once

#include <string>

#include "base/error.h"

namespace jmo::test {

bool add_test(const char* name, void (*body)());

// Not a std::exception, so that nothing under test catches it.
struct Failure {
  std::string message;
};

template <class... Details>
[[noreturn]] void fail(const char* file, int line, const char* claim, const Details&... details) {
  throw Failure{Error(file, ":", line, ": ", claim, " ", details...).what()};
}

template <class Body>
std::string error_from(Body body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

inline bool contains(const std::string& text, const std::string& part) { return text.find(part) != text.npos; }

}  // namespace jmo::test

#define TEST(name)                                                   \
  static void name();                                                \
  static const bool name##_added = jmo::test::add_test(#name, name); \
  static void name()

// Further arguments are printed if the claim is false.
#define CHECK(claim, ...) ((claim) ? void() : jmo::test::fail(__FILE__, __LINE__, #claim __VA_OPT__(, ) __VA_ARGS__))

#define CHECK_THROWS(statement, words)                                     \
  do {                                                                     \
    const std::string message = jmo::test::error_from([&] { statement; }); \
    CHECK(jmo::test::contains(message, words), "but got: ", message);      \
  } while (false)
