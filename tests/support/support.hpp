// What nearly every test uses.
#pragma once

#include "support/exchange.hpp"
#include "support/expect.hpp"
#include "support/floats.hpp"
#include "support/job.hpp"
#include "support/noise.hpp"
