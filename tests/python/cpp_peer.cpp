// Sends a dict to Python, and checks the one that comes back.
#include <algorithm>
#include <vector>

#include <ringfeed/receiver.hpp>
#include <ringfeed/sender.hpp>

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test too.
  using namespace ringfeed;
  if (argc != 3) return 2;
  Receiver receiver(argv[2], {.senders = 1});
  Sender sender(argv[1]);
  const std::vector<float> pixels{1, 2, 3, 4, 5, 6};
  const std::vector<std::int64_t> labels{7};
  sender.send({{"image", TensorView(pixels, {2, 3})}, {"label", TensorView(labels)}});
  sender.finish();

  Dataset batch;
  if (receiver.receive(batch) != Status::ok) return 1;
  const Structure dict = *batch.structure();
  const bool right =
      batch["image"].shape() == Shape({3, 2}) &&
      std::ranges::equal(batch["image"].as<float>(), std::vector<float>{1, 4, 2, 5, 3, 6}) &&
      dict["ids"][1].integer() == 2 && dict["path"].text() == "a.jpg";
  return right ? 0 : 1;
}
