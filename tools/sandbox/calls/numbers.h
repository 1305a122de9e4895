// Calls that older headers lack. From 424 on, the architectures number them alike.
#pragma once

namespace vramgov::sandbox {

constexpr long kPidfdSendSignal = 424;
constexpr long kIoUringSetup = 425;
constexpr long kIoUringEnter = 426;
constexpr long kIoUringRegister = 427;
constexpr long kOpenTree = 428;
constexpr long kMoveMount = 429;
constexpr long kFsopen = 430;
constexpr long kFsconfig = 431;
constexpr long kFsmount = 432;
constexpr long kFspick = 433;
constexpr long kOpenat2 = 437;
constexpr long kPidfdGetfd = 438;
constexpr long kFaccessat2 = 439;
constexpr long kMountSetattr = 442;
constexpr long kQuotactlFd = 443;

}  // namespace vramgov::sandbox
