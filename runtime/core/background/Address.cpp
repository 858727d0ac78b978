#include "runtime/core/background/Address.h"

#include <array>
#include <cstdlib>
#include <ifaddrs.h>
#include <memory>
#include <net/if.h>
#include <netdb.h>
#include <sstream>
#include <unistd.h>

namespace reshard {
namespace {

/// Empty for what is no IP address, or one that holds only on its own link.
std::string numeric(const sockaddr *address) {
  std::array<char, NI_MAXHOST> text{};
  if (!address)
    return "";
  socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in)
                                                 : sizeof(sockaddr_in6);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0,
              NI_NUMERICHOST);
  std::string result = text.data();
  return result.starts_with("fe80") ? "" : result;
}

/// Both libraries take a list. NCCL's has prefixes, unless it starts with `=`,
/// and what to leave out if it starts with `^`.
bool isNamed(const std::string &interface, std::string list, bool exact) {
  bool inverts = list.starts_with('^');
  list.erase(0, inverts);
  if (list.starts_with('=')) {
    exact = true;
    list.erase(0, 1);
  }
  std::istringstream names(list);
  for (std::string name; std::getline(names, name, ',');)
    if (exact ? interface == name : interface.starts_with(name))
      return !inverts;
  return inverts;
}

/// Of an interface that is up and not loopback, or else empty.
std::string addressNamedBy(const char *variable, bool exact) {
  const char *names = std::getenv(variable);
  ifaddrs *all = nullptr;
  if (!names || getifaddrs(&all) != 0)
    return "";
  std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(all, freeifaddrs);
  for (int family : {AF_INET, AF_INET6})
    for (const ifaddrs *each = all; each; each = each->ifa_next)
      if (each->ifa_addr && each->ifa_addr->sa_family == family &&
          (each->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP &&
          isNamed(each->ifa_name, names, exact) &&
          !numeric(each->ifa_addr).empty())
        return numeric(each->ifa_addr);
  return "";
}

std::string addressOfHostName() {
  std::array<char, NI_MAXHOST> name{};
  addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo *all = nullptr;
  if (gethostname(name.data(), name.size() - 1) != 0 ||
      getaddrinfo(name.data(), nullptr, &hints, &all) != 0)
    return "";
  std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(all, freeaddrinfo);
  for (const addrinfo *each = all; each; each = each->ai_next)
    if (std::string address = numeric(each->ai_addr); !address.empty())
      return address;
  return "";
}

} // namespace

std::string ownAddress(const std::string &given) {
  bool isLoopback = given.starts_with("127.") || given == "::1";
  for (const std::string &address :
       {addressNamedBy("RESHARD_SOCKET_IFNAME", /*exact=*/true),
        isLoopback ? "" : given,
        addressNamedBy("GLOO_SOCKET_IFNAME", /*exact=*/true),
        addressNamedBy("NCCL_SOCKET_IFNAME", /*exact=*/false), given})
    if (!address.empty())
      return address;
  const char *gloo = std::getenv("GLOO_SOCKET_IFNAME");
  std::string address =
      gloo && std::string_view(gloo) == "lo" ? "" : addressOfHostName();
  return address.empty() ? "127.0.0.1" : address;
}

} // namespace reshard
