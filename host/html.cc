#include "host/html.h"

#include <fmt/core.h>

#include <cstdint>

namespace berth {
namespace {

// The policy forbids scripts and every fetch, whatever a name may hold.
constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
)";

constexpr std::string_view kStyle = R"(
body{font:15px/1.45 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:1120px;margin:24px auto;padding:0 16px}
h1{font-size:24px;overflow-wrap:anywhere}h2{font-size:19px;margin:32px 0 8px;border-bottom:1px solid #d5dae1}
p{color:#4a5565;margin:6px 0}img,svg,figure{max-width:100%}figure{margin:0}figcaption{font-weight:600;overflow-wrap:anywhere}
.row{display:flex;flex-wrap:wrap;gap:16px;align-items:flex-start;margin:12px 0}
.tile{background:#f1f4f8;border-radius:6px;padding:10px 16px}.tile b{display:block;font-size:24px}
table{border-collapse:collapse;font-variant-numeric:tabular-nums}td,th{padding:2px 8px;text-align:right}
td:first-child,th:first-child,.text,.facts td{text-align:left;overflow-wrap:anywhere}.facts th{white-space:nowrap}
.legend{font-size:13px;margin:0 0 0 52px;overflow-wrap:anywhere}.legend>span{margin-right:12px;display:inline-block}
.key{width:26px;height:10px;margin-right:5px}i{display:inline-block;width:11px;height:11px;border-radius:2px;margin-right:5px}
svg{font-size:12px}text{fill:#4a5565}.mid{text-anchor:middle}.end{text-anchor:end}
.grid{stroke:#e2e6ec}.mark{stroke:#6b7585;stroke-dasharray:4 3}
polyline{fill:none;stroke-linejoin:round}.line{stroke-width:2}.faint{stroke-opacity:.35}
)";

}  // namespace

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (std::string_view("&<>\"'").find(c) != std::string_view::npos) {
      escaped += fmt::format("&#{};", static_cast<int>(c));
    } else {
      escaped += static_cast<unsigned char>(c) < 0x20 ? ' ' : c;
    }
  }
  return escaped;
}

std::string name_html(std::string_view name) { return fmt::format("<bdi>{}</bdi>", escape_html(name)); }

std::string jpeg_url(std::string_view bytes) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text = "data:image/jpeg;base64,";
  for (size_t first = 0; first < bytes.size(); first += 3) {
    const std::string_view group = bytes.substr(first, 3);
    uint32_t bits = 0;
    for (size_t i = 0; i < group.size(); ++i) bits |= static_cast<uint8_t>(group[i]) << (16 - 8 * i);
    for (size_t i = 0; i < 4; ++i) text += i <= group.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return text;
}

std::string html_page(std::string_view title, std::string_view body, std::string_view style) {
  return fmt::format("{0}<style>{1}{2}</style>\n<title>{3}</title><h1>{3}</h1>\n{4}\n</html>\n", kHead, kStyle, style,
                     escape_html(title), body);
}

std::string html_tiles(std::span<const std::pair<std::string, std::string>> figures) {
  std::string html = R"(<div class="row">)";
  for (const auto& [name, value] : figures) {
    html += fmt::format(R"(<div class="tile">{}<b>{}</b></div>)", name_html(name), escape_html(value));
  }
  return html + "</div>";
}

std::string html_facts(std::span<const std::pair<std::string, std::string>> facts) {
  std::string html = R"(<table class="facts">)";
  for (const auto& [name, value] : facts) {
    html += fmt::format("<tr><th>{}</th><td>{}</td></tr>", escape_html(name), name_html(value));
  }
  return html + "</table>";
}

}  // namespace berth
