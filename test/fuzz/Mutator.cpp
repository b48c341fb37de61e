#include "test/fuzz/Mutator.h"

#include "test/fuzz/Stream.h"

#include <google/protobuf/message.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <array>

namespace neb::fuzz {
namespace {

namespace pb = google::protobuf;
using Field = pb::FieldDescriptor;

constexpr std::array kExtremeNumbers = {"2147483647",
                                        "2147483648",
                                        "-2147483648",
                                        "4294967295",
                                        "1099511627776",
                                        "68719476736",
                                        "9223372036854775807",
                                        "-9223372036854775808",
                                        "18446744073709551615",
                                        "1e38",
                                        "1e-45",
                                        "0.5",
                                        "nan",
                                        "inf",
                                        "-inf",
                                        "true"};
constexpr std::array kOddWords = {"\"\"", "[]", "{}", "[[]]", "[1]", "[\"a\"]", "null", "\"..\""};

class Mutator {
public:
  explicit Mutator(uint64_t seed) : dice(seed) {}

  std::string text(std::string_view input, std::string_view donor) {
    // The unit is a word, or else a line.
    const char *bounds = dice.chance(0.6) ? " ,:=[]{}\n" : "\n";
    std::string_view old = pieceOf(input, bounds);
    std::string piece(pieceOf(donor, bounds));
    if (dice.chance(0.4))
      piece = bounds[0] == '\n' ? "" : dice.chance(0.3) ? pick(kOddWords) : number();
    else if (bounds[0] == '\n')
      piece.append("\n").append(old);
    return std::string(input).replace(old.data() - input.data(), old.size(), piece);
  }

  std::string message(const std::string &type, std::string_view input, std::string_view donor) {
    std::unique_ptr<pb::Message> changed = parse(type, input), source = parse(type, donor);
    std::vector<pb::Message *> parts = partsOf(*changed);
    donors = partsOf(*source);
    change(*pick(parts));
    return changed->SerializePartialAsString();
  }

  std::string stream(const Form &form, std::string_view input, std::string_view donor) {
    std::vector<std::string> messages = splitStream(input), others = splitStream(donor);
    if (messages.empty() || others.empty())
      return std::string(donor);
    auto place = messages.begin() + below(messages.size());
    if (place == messages.begin())
      *place = message(form.firstMessage, *place, others[0]);
    else if (dice.chance(0.7))
      *place = message(form.message, *place, pick(others));
    else if (dice.chance(0.6))
      messages.insert(place, pick(others));
    else
      messages.erase(place, dice.chance(0.5) ? place + 1 : messages.end());
    return joinStream(messages);
  }

private:
  int below(size_t count) { return dice.between(0, int(count) - 1); }

  template <typename List>
  typename List::value_type pick(const List &list) {
    return list[below(list.size())];
  }

  std::string number() {
    return dice.chance(0.3) ? pick(kExtremeNumbers) : std::to_string(dice.between(-3, 12));
  }

  std::string_view pieceOf(std::string_view text, const char *bounds) {
    size_t start = text.substr(0, below(text.size() + 1)).find_last_of(bounds) + 1;
    return text.substr(start, text.find_first_of(bounds, start) - start);
  }

  static std::unique_ptr<pb::Message> parse(const std::string &type, std::string_view bytes) {
    const pb::Descriptor *known = pb::DescriptorPool::generated_pool()->FindMessageTypeByName(type);
    std::unique_ptr<pb::Message> message(
        pb::MessageFactory::generated_factory()->GetPrototype(known)->New());
    message->ParsePartialFromArray(bytes.data(), int(bytes.size()));
    return message;
  }

  static std::vector<const Field *> fieldsSetIn(const pb::Message &message) {
    std::vector<const Field *> fields;
    message.GetReflection()->ListFields(message, &fields);
    return fields;
  }

  /// `root` and all messages within it.
  static std::vector<pb::Message *> partsOf(pb::Message &root) {
    std::vector parts = {&root};
    for (size_t next = 0; next < parts.size(); ++next) {
      pb::Message *part = parts[next];
      const pb::Reflection &access = *part->GetReflection();
      for (const Field *field : fieldsSetIn(*part)) {
        if (field->message_type() && !field->is_repeated())
          parts.push_back(access.MutableMessage(part, field));
        else if (field->message_type())
          for (int i = 0; i < access.FieldSize(*part, field); ++i)
            parts.push_back(access.MutableRepeatedMessage(part, field, i));
      }
    }
    return parts;
  }

  void change(pb::Message &message) {
    const pb::Descriptor &type = *message.GetDescriptor();
    const pb::Reflection &access = *message.GetReflection();
    std::vector<const Field *> used = fieldsSetIn(message);
    const Field *field =
        !used.empty() && dice.chance(0.85) ? pick(used) : type.field(below(type.field_count()));
    if (!field->is_repeated())
      return dice.chance(0.1) ? access.ClearField(&message, field) : put(message, field);

    // Adding, swapping and removing make an insertion, a replacement or a removal anywhere.
    int kind = below(4);
    if (kind != 0)
      put(message, field);
    int last = access.FieldSize(message, field) - 1;
    if (last < 0)
      return;
    for (int i = below(last + 1); i < last; ++i) {
      access.SwapElements(&message, field, i, kind == 0 ? i + 1 : last);
      if (kind > 1)
        break;
    }
    if (kind != 1)
      access.RemoveLast(&message, field);
  }

  /// Sets a single field, or adds to a repeated one.
  void put(pb::Message &message, const Field *field) {
    const pb::Reflection &access = *message.GetReflection();
    if (field->message_type()) {
      pb::Message *part = field->is_repeated() ? access.AddMessage(&message, field)
                                               : access.MutableMessage(&message, field);
      std::erase_if(donors,
                    [&](auto *other) { return other->GetDescriptor() != part->GetDescriptor(); });
      return donors.empty() ? change(*part) : part->CopyFrom(*pick(donors));
    }
    if (field->cpp_type() != Field::CPPTYPE_STRING)
      return void(pb::TextFormat::ParseFieldValueFromString(number(), field, &message));
    std::string value = donatedString(dice.chance(0.5) ? field : nullptr);
    if (field->is_repeated())
      return access.AddString(&message, field, value);
    access.SetString(&message, field, value);
  }

  /// One of the donor's values of `wanted`, or of any field.
  std::string donatedString(const Field *wanted) {
    std::vector<std::string> values = {"", number()};
    for (const pb::Message *donor : donors) {
      const pb::Reflection &access = *donor->GetReflection();
      for (const Field *field : fieldsSetIn(*donor)) {
        if (field->cpp_type() != Field::CPPTYPE_STRING || (wanted && field != wanted))
          continue;
        values.push_back(
            field->is_repeated()
                ? access.GetRepeatedString(*donor, field, below(access.FieldSize(*donor, field)))
                : access.GetString(*donor, field));
      }
    }
    return pick(values);
  }

  sim::Dice dice;
  std::vector<pb::Message *> donors;
};

} // namespace

std::string mutate(const Form &form, std::string_view input, std::string_view donor,
                   uint64_t seed) {
  Mutator mutator(seed);
  if (!form.firstMessage.empty())
    return mutator.stream(form, input, donor);
  return form.message.empty() ? mutator.text(input, donor)
                              : mutator.message(form.message, input, donor);
}

} // namespace neb::fuzz
