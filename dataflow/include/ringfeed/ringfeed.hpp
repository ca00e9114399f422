// All of ringfeed. Start with sender.hpp and receiver.hpp, or drain.hpp for a device.
//
//     Receiver both("", {.senders = 1});
//     Sender(both.handle()).finish();
#pragma once

#include <ringfeed/codec.hpp>
#include <ringfeed/device_subscriber.hpp>
#include <ringfeed/drain.hpp>
#include <ringfeed/launch_parameters.hpp>
#include <ringfeed/outfeed.hpp>
#include <ringfeed/pump.hpp>
#include <ringfeed/queue.hpp>
#include <ringfeed/receiver.hpp>
#include <ringfeed/ring.hpp>
#include <ringfeed/sender.hpp>
#include <ringfeed/size.hpp>
#include <ringfeed/stacks.hpp>
#include <ringfeed/stream.hpp>
#include <ringfeed/table.hpp>
