// Pages that need no other file and run no script. chart.h draws into them.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace berth {

// Safe in HTML's text and in a quoted attribute.
std::string escape_html(std::string_view text);
// The same as an element, so that a name that runs from right to left does not reorder what is around it.
std::string name_html(std::string_view name);

// An address that holds the picture itself.
std::string jpeg_url(std::string_view bytes);

// A whole page, headed by `title`, which is plain text. `style` adds to the style sheet that all pages share.
std::string html_page(std::string_view title, std::string_view body, std::string_view style = {});

// Both take names and values as plain text. Tiles are for a few headline figures.
std::string html_tiles(std::span<const std::pair<std::string, std::string>> figures);
std::string html_facts(std::span<const std::pair<std::string, std::string>> facts);

}  // namespace berth
