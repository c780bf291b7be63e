// What torchrun and Slurm tell a process of its place.
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "runtime/deploy/needs.h"

namespace hotforge {
namespace {

bool is_set(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0';
}

int number(const char* name) {
  const char* value = std::getenv(name);
  const std::string_view text = value != nullptr ? value : "";
  int result = -1;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), result);
  if (end != text.end() || result < 0)
    refuse("{} is \"{}\"; a launcher sets it to a whole number", name, text);
  return result;
}

Shard read_shard(const char* index, const char* count) {
  const Shard shard{number(index), number(count)};
  if (shard.index >= shard.count)
    refuse("{} is {}; it must be less than {}, which is {}", index, shard.index, count, shard.count);
  return shard;
}

// RANK and WORLD_SIZE alone say nothing: people export them, and so do clusters.
bool under_torchrun() { return is_set("TORCHELASTIC_RUN_ID"); }

bool under_srun() {
  // sbatch sets the task variables for its script too, which runs once and is no step of the job.
  if (!is_set("SLURM_PROCID") || !is_set("SLURM_STEP_ID")) return false;
  if (!is_set("SLURM_PTY_PORT")) return true;
  // What is typed at the shell of `srun --pty` runs once too. An srun typed there passes the variable on, but
  // its tasks read a pipe where the shell reads a terminal.
  if (!is_set("SLURM_TASK_PID")) return false;
  const int task = number("SLURM_TASK_PID");
  std::error_code ignored;
  return task == getpid() || std::filesystem::is_fifo(fmt::format("/proc/{}/fd/0", task), ignored);
}

}  // namespace

// torchrun comes first, since srun often starts one torchrun on each node.
Shard Shard::from_environment() {
  if (under_torchrun()) return read_shard("RANK", "WORLD_SIZE");
  if (!under_srun()) return {};
  for (const char* count : {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}) {
    if (is_set(count)) return read_shard("SLURM_PROCID", count);
  }
  return {};
}

int deploy::local_rank() {
  if (under_torchrun() && is_set("LOCAL_RANK")) return number("LOCAL_RANK");
  return under_srun() && is_set("SLURM_LOCALID") ? number("SLURM_LOCALID") : 0;
}

}  // namespace hotforge
