-- The twin of `Line` in `algorithm/credit.rs`, exact to the last bit. A credit is 64 bits that
-- wrap, held as the high 44 and the low 20. Only differences of credits are single numbers.

local LIMB, HIGH = 2 ^ 20, 2 ^ 44

-- The credit at a time. A line is the slope, with 60 fractional bits, as three limbs from the
-- lowest, and then the offset. No product below passes 2^52.
local function credit_at(line, micros, nanos)
  local s0, s1, s2 = line[1], line[2], line[3]
  local low = micros % LIMB * 1000 + nanos
  local t0 = low % LIMB
  local high = floor(micros / LIMB) * 1000 + (low - t0) / LIMB
  local t1 = high % LIMB
  local t2 = (high - t1) / LIMB
  local carry = floor(t0 * s0 / LIMB) + t0 * s1 + t1 * s0
  carry = floor(carry / LIMB) + t0 * s2 + t1 * s1 + t2 * s0
  carry = floor(carry / LIMB) + t1 * s2 + t2 * s1 + line[5]
  low = carry % LIMB
  return ((carry - low) / LIMB + t2 * s2 + line[4]) % HIGH, low
end

local function difference(high, low, less_high, less_low)
  return ((high - less_high + HIGH / 2) % HIGH - HIGH / 2) * LIMB + (low - less_low)
end
