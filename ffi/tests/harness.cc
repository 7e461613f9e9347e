// Runs every test, or those whose names contain the first argument.
#include "tests/harness.h"

#include <unistd.h>

#include <cstdio>
#include <map>

namespace jmo::test {
namespace {

constexpr int kHangSeconds = 120;

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

std::string failure_of(void (*body)()) {
  try {
    body();
    return {};
  } catch (const Failure& failure) {
    return failure.message;
  } catch (const std::exception& error) {
    return std::string("threw: ") + error.what();
  }
}

}  // namespace

bool add_test(const char* name, void (*body)()) {
  if (!tests().emplace(name, body).second) throw Error("two tests are named ", name);
  return true;
}

}  // namespace jmo::test

int main(int argc, char** argv) {
  using namespace jmo::test;
  setvbuf(stdout, nullptr, _IONBF, 0);  // A crash or the alarm leaves the test's name as the last thing printed.
  int passed = 0, failed = 0;
  for (const auto& [name, body] : tests()) {
    if (argc > 1 && !contains(name, argv[1])) continue;
    printf("%s ... ", name.c_str());
    alarm(kHangSeconds);
    const auto start = jmo::Clock::now();
    const std::string failure = failure_of(body);
    if (failure.empty()) {
      ++passed, printf("ok (%.2f s)\n", jmo::Seconds(jmo::Clock::now() - start).count());
    } else {
      ++failed, printf("FAILED\n  %s\n", failure.c_str());
    }
  }
  printf("%d passed, %d failed\n", passed, failed);
  return failed || !passed;
}
