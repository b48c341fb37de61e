// All that a peer can send once TLS has proved its key. An input is one direction of a link: a
// hello and then frames, which go through a session to the real engine or to a probe.
#include "runtime/net/Hello.h"
#include "runtime/net/Session.h"
#include "runtime/probe/Survey.h"
#include "test/fuzz/LoneCloud.h"
#include "test/fuzz/Stream.h"
#include "test/fuzz/Target.h"

namespace neb::fuzz {
namespace {

using sim::must;

/// Two clouds that mirror each other, with no run folders yet.
const sim::ToyJob &freshJob() {
  static sim::ToyJob job(/*seed=*/3, /*cloudCount=*/2);
  job.settings = {.steps = 2, .mirrorEvery = 1};
  for (CloudId cloud : {0, 1}) {
    job.mirror(cloud, 1 - cloud);
    std::filesystem::remove_all(job.runFolder(cloud));
  }
  return job;
}

/// A training or a probing cloud.
class End {
public:
  End(const sim::ToyJob &job, CloudId id, bool isProbing, uint64_t process = 1)
      : peer(1 - id), lone(must(LoneCloud::open(job, id, job.bundles[id], process))) {
    proto::Probe::CloudFinding own;
    own.set_cloud(id);
    own.set_speed(1);
    if (isProbing)
      survey.emplace(job.bundles[id], *lone, *lone, Survey::Limits{Seconds(0), Seconds(9)}, own);
    connect();
  }

  void connect() {
    session = Session(1);
    received = 0;
    events().onConnected(peer, /*isNewSession=*/true);
    settle();
  }

  /// After a goodbye the peer comes back as a new process.
  bool receive(proto::Frame frame) {
    if (frame.has_goodbye())
      return connect(), true;
    // Frames without a number take the next, so that one can be added or dropped.
    if ((frame.has_envelope() || frame.has_part()) && frame.sequence() == 0)
      frame.set_sequence(received + 1);
    received = std::max(received, frame.sequence());
    Result<std::vector<proto::Envelope>> envelopes = session.receive(frame, Connections::Several);
    for (proto::Envelope &envelope : envelopes.value_or(std::vector<proto::Envelope>())) {
      events().onEnvelope(peer, std::move(envelope));
      settle();
    }
    return envelopes.has_value();
  }

  std::deque<proto::Envelope> takeSent() { return std::exchange(lone->sent, {}); }
  bool hasFinished() const {
    return survey ? survey->outcome() && *survey->outcome() : lone->hasFinished();
  }

private:
  PeerEvents &events() { return survey ? static_cast<PeerEvents &>(*survey) : lone->engine; }

  void settle() {
    survey ? survey->advance() : lone->settle();
    lone->time += Seconds(0.01);
  }

  CloudId peer;
  std::unique_ptr<LoneCloud> lone;
  std::optional<Survey> survey;
  Session session;
  uint64_t received = 0;
};

/// What `sender` says in a whole run, in which it may lose its disk once its first step is
/// mirrored.
std::string record(CloudId sender, bool isProbing, bool losesDisk) {
  const sim::ToyJob &job = freshJob();
  proto::Hello hello = helloOf(job.bundles[sender], job.settings);
  hello.set_probing(isProbing);
  std::vector messages = {hello.SerializeAsString()};
  End listener(job, 1 - sender, isProbing);
  std::optional<End> speaker(std::in_place, job, sender, isProbing);
  auto say = [&](const proto::Frame &frame) {
    messages.push_back(frame.SerializeAsString());
    listener.receive(frame);
  };
  for (int turn = 0; turn < 1000 && !listener.hasFinished(); ++turn) {
    proto::Frame frame;
    for (const proto::Envelope &envelope : speaker->takeSent()) {
      *frame.mutable_envelope() = envelope;
      say(frame);
    }
    for (const proto::Envelope &envelope : listener.takeSent()) {
      *frame.mutable_envelope() = envelope;
      speaker->receive(frame);
      const proto::Notice &notice = envelope.notice();
      if (!notice.has_mirrored() || !std::exchange(losesDisk, false))
        continue;
      speaker.reset();
      std::filesystem::remove_all(job.runFolder(sender));
      speaker.emplace(job, sender, isProbing, /*process=*/2);
      frame.Clear();
      frame.set_goodbye(0);
      say(frame);
      break;
    }
  }
  return joinStream(messages);
}

} // namespace

bool run(std::string_view input) {
  std::vector<std::string> messages = splitStream(input);
  proto::Hello theirs;
  if (messages.empty() || !theirs.ParseFromString(messages[0]))
    return false;
  const sim::ToyJob &job = freshJob();
  CloudId id = theirs.cloud() == job.bundles[0].clouds(0).name() ? 1 : 0;
  proto::Hello ours = helloOf(job.bundles[id], job.settings);
  ours.set_probing(theirs.probing());
  if (findMismatch(ours, theirs))
    return false;

  End end(job, id, theirs.probing());
  for (const std::string &message : std::span(messages).subspan(1))
    if (proto::Frame frame; !frame.ParseFromString(message) || !end.receive(std::move(frame)))
      return false;
  return end.hasFinished();
}

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  for (CloudId sender : {0, 1})
    for (auto [isProbing, losesDisk] : {std::pair(false, false), {false, true}, {true, false}})
      inputs.push_back(record(sender, isProbing, losesDisk));
  return inputs;
}

Form form() { return {.message = "neb.proto.Frame", .firstMessage = "neb.proto.Hello"}; }

} // namespace neb::fuzz
