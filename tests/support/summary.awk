# Reads CTest's JUnit file and prints why each skipped test was skipped, then the totals.
# CTest's own summary gives no reasons and counts a skipped test as a pass.

function unescape(text) {
  sub(/<\/system-out>.*/, "", text)
  gsub(/&lt;/, "<", text)
  gsub(/&gt;/, ">", text)
  gsub(/&quot;/, "\"", text)
  gsub(/&apos;/, "'", text)
  gsub(/&amp;/, "\\&", text)
  return text
}

/<testcase / {
  split($0, attributes, "\"")
  name = unescape(attributes[2])
  outcome = /status="run"/ ? "passed" : "failed"
  reason = ""
}
/<skipped message="(SKIP_|Disabled)/ { outcome = "skipped" }

# The reason runs from the last "SKIPPED:" to the next empty line.
/^ *$/ || /^[ \t]*<\// { in_reason = 0 }
/SKIPPED:/ {
  sub(/.*SKIPPED:/, "")
  reason = ""
  in_reason = 1
}
in_reason && !/explicitly with message/ { reason = reason " " unescape($0) }
/<\/system-out>/ { in_reason = 0 }

/<\/testcase>/ {
  total[outcome]++
  gsub(/[ \t]+/, " ", reason)
  if (outcome == "skipped") print "skipped  " name "\n        " (reason ~ /[^ ]/ ? reason : " no reason given")
  if (outcome == "failed") print "FAILED   " name
}

END { printf "%d passed, %d failed, %d skipped\n", total["passed"], total["failed"], total["skipped"] }
