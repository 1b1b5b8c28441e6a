-- Charges every limit or none. The argument is how many nanoseconds away a booked turn may be, or
-- -1 to book none and -2 to charge nothing, and then how late a paced turn may have started.
--
-- The reply is whether it charged, the stamp, the time, the key's pause, and each limit's report.

local patience, lateness = read('<dd', ARGV[count + 2])
local wait = max(until_time(shut, shut_ns), until_time(paused, paused_ns), 0)
local admits, reports = patience >= -1 and wait <= max(patience, 0), ''
for index = 1, count do
  local limit = limits[index]
  reports = reports .. limit.report
  if admits and not limit.fits then
    if patience < 0 then
      admits = false
    else
      wait = max(wait, limit.wait())
      admits = wait <= patience
    end
  end
end

if admits then
  local ahead = wait > 0 and wait or max(-lateness, until_time(0, 0))
  local spent = false
  for index = 1, count do
    spent = limits[index].charge(ahead) or spent
  end
  if wait > max(until_time(booked, booked_ns), 0) then
    booked, booked_ns = time_in(wait)
    spent = true
  end
  if spent then
    save()
  end
end
return pack('<dddddd', admits and 1 or 0, stamp, now, now_ns, paused, paused_ns) .. reports
