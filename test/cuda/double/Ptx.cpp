#include "test/cuda/double/Ptx.h"

#include <algorithm>

namespace neb::fake {
namespace {

using Words = std::vector<std::string>;

Words split(std::string_view text, std::string_view separators) {
  Words words;
  for (size_t start = 0; (start = text.find_first_not_of(separators, start)) != text.npos;) {
    size_t end = std::min(text.find_first_of(separators, start), text.size());
    words.emplace_back(text.substr(start, end - start));
    start = end;
  }
  return words;
}

template <size_t Size>
int indexIn(const std::string_view (&names)[Size], std::string_view name) {
  const auto *found = std::ranges::find(names, name);
  return found == std::end(names) ? -1 : static_cast<int>(found - names);
}

#define NEB_PTX_TEXT(name, text) text,
constexpr std::string_view kOpcodes[] = {NEB_PTX_OPCODES(NEB_PTX_TEXT)};
constexpr std::string_view kModifiers[] = {NEB_PTX_MODIFIERS(NEB_PTX_TEXT)};
/// By their sets of `Order`.
constexpr std::string_view kComparisons[] = {"",    "lt",  "eq",  "le",  "gt",  "ne",  "ge", "num",
                                             "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"};
constexpr std::string_view kTypes[] = {"b8", "b16", "b32", "b64", "u8",  "u16", "u32", "u64",
                                       "s8", "s16", "s32", "s64", "f16", "f32", "f64"};

class KernelReader {
public:
  explicit KernelReader(Kernel &kernel) : kernel(kernel) {}

  void readLine(const std::string &line, const Words &words) {
    if (words[0] == ".param") {
      if (words[1] != ".u64")
        throw Fault("a parameter that is not 64 bits wide: " + line);
      parameters[words.back()] = kernel.parameters++;
    } else if (words[0] == ".maxntid") {
      kernel.mostThreads = std::stoul(words[1]);
    } else if (words[0].back() == ':') {
      labels[words[0].substr(0, words[0].size() - 1)] = static_cast<int64_t>(kernel.code.size());
    } else if (words[0] != ".reg" && words[0] != ".pragma" && words[0] != ")") {
      readInstruction(line, words);
    }
  }

  void finish() {
    for (auto &[index, label] : branches)
      kernel.code[index].offset = labels.at(label);
  }

private:
  void readInstruction(const std::string &line, Words words) {
    Instruction instruction = {.text = line};
    if (words[0][0] == '@') {
      instruction.guardIsNegated = words[0][1] == '!';
      instruction.guard = registerOf(words[0].substr(instruction.guardIsNegated ? 2 : 1));
      words.erase(words.begin());
    }
    readName(split(words[0], "."), instruction);
    if (size_t brace = line.find('{'); brace < line.find(','))
      instruction.results =
          static_cast<int>(split(line.substr(brace, line.find('}') - brace), ",").size());
    for (size_t index = 1; index < words.size(); ++index)
      if (instruction.opcode == Opcode::Bra)
        branches[kernel.code.size()] = words[index];
      else if (words[index][0] == '[')
        readAddress(split(words[index], "[]+"), instruction);
      else
        instruction.operands.push_back(registerOf(words[index]));
    kernel.code.push_back(std::move(instruction));
  }

  static void readName(const Words &parts, Instruction &instruction) {
    int opcode = indexIn(kOpcodes, parts[0]);
    if (opcode < 0)
      throw Fault("an instruction that the test double lacks: " + instruction.text);
    instruction.opcode = static_cast<Opcode>(opcode);
    for (size_t index = 1; index < parts.size(); ++index) {
      const std::string &part = parts[index];
      if (int orders = indexIn(kComparisons, part); orders > 0)
        instruction.orders = orders;
      else if (int modifier = indexIn(kModifiers, part); modifier >= 0)
        instruction.modifiers |= 1U << modifier;
      else if (part == "pred" || part == "tf32")
        instruction.types.push_back({part[0], part == "pred" ? 1 : 32});
      else if (indexIn(kTypes, part) >= 0)
        instruction.types.push_back({part[0], std::stoi(part.substr(1))});
      else
        throw Fault("a modifier that the test double lacks: " + instruction.text);
    }
  }

  void readAddress(const Words &parts, Instruction &instruction) {
    instruction.offset = parts.size() > 1 ? std::stoll(parts[1]) : 0;
    bool isParameter = instruction.has(Modifier::Param);
    if (isParameter)
      instruction.offset += 8 * int64_t{parameters.at(parts[0])};
    instruction.operands.insert(instruction.operands.begin(),
                                registerOf(isParameter ? "0" : parts[0]));
  }

  int registerOf(const std::string &word) {
    if (word == "%tid.x" || word == "%ctaid.x")
      return word == "%tid.x" ? kThreadRegister : kBlockRegister;
    auto claim = [&](auto &names, const auto &key) {
      auto [entry, isNew] = names.try_emplace(key, kernel.registers);
      kernel.registers += isNew;
      return entry->second;
    };
    if (word == "_" || (word[0] == '%' && std::isdigit(word.back())) || word == "tmp")
      return claim(registers, word);
    return claim(kernel.immediates, valueOf(word));
  }

  static uint64_t valueOf(const std::string &word) {
    // The one shared array starts the block's shared memory.
    if (word == "neb_shared")
      return 0;
    if (word.starts_with("0f") || word.starts_with("0d") || word.starts_with("0x"))
      return std::stoull(word.substr(2), nullptr, 16);
    if (word.find_first_not_of("-0123456789U") != word.npos)
      throw Fault("an operand that the test double lacks: " + word);
    return std::stoull(word);
  }

  Kernel &kernel;
  std::map<std::string, int> parameters, registers;
  std::map<std::string, int64_t> labels;
  std::map<size_t, std::string> branches;
};

} // namespace

Assembly parsePtx(std::string_view text) {
  Assembly module;
  std::vector<KernelReader> readers;
  for (const std::string &whole : split(text, "\n"))
    for (const std::string &line : split(whole.substr(0, whole.find("//")), ";")) {
      Words words = split(line, " \t,{}(");
      if (words.empty() || words[0] == ".address_size" || words[0] == ".extern")
        continue;
      if (words[0] == ".version") {
        module.version = 10 * std::stoi(words[1]) + (words[1].back() - '0');
      } else if (words[0] == ".target") {
        module.target = std::stoi(words[1].substr(3));
      } else if (words[0] == ".visible" && words[1] == ".entry") {
        readers.emplace_back(module.kernels[words[2]] = {words[2]});
      } else if (readers.empty()) {
        throw Fault("not PTX: " + line);
      } else {
        readers.back().readLine(line, words);
      }
    }
  for (KernelReader &reader : readers)
    reader.finish();
  return module;
}

} // namespace neb::fake
