#include "runtime/cuda/CudaBackend.h"

#include <gmock/gmock.h>

TEST(NoCudaTest, RefusesCudaTensorsAndSaysWhatToDo) {
  EXPECT_THAT(
      [] { reshard::makeCudaBackend(2); },
      testing::ThrowsMessage<reshard::Error>(testing::ContainsRegex(
          "on cuda:2, but reshard was built without CUDA.*pip install")));
}
